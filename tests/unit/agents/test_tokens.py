"""The learner sees what the engine saw, whatever the template or the agent does to the history."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayrl.agents.calls import make_parser
from rayrl.agents.dialogue import Dialogue
from rayrl.agents.templating import Writer
from rayrl.agents.transcript import Call, Transcript, as_completion
from rayrl.config.data import DataConfig
from rayrl.errors import LimitReached
from rayrl.learners.forward.packing import build_tree
from rayrl.learners.sample import Sample
from rayrl.models.chat import Chat
from rayrl.models.turn_ends import TOOL
from rayrl.records import Completion, Prompt
from tests.tiny import TEMPLATE
from tests.tiny_agent import APPENDS, CLOSE, OPEN, REWRITES, THINK, agent_tokenizer

TRIMS = APPENDS.replace("{{ m.content }}", "{{ m.content | trim }}")
EOS, USER, ASSISTANT = 2, 4, 5


@functools.cache
def setting(template):
    chat = Chat(agent_tokenizer(template), DataConfig())
    return chat, Writer(chat, "hermes")


class Talk:
    def __init__(self, template=APPENDS, tools=()):
        self.chat, self.writer = setting(template)
        self.dialogue = Dialogue(self.chat, self.writer, make_parser(self.chat, "hermes"))
        self.messages, self.calls, self.tools = [], [], list(tools)

    def turn(self, news, reply, finished=True):
        """`reply` has tokens, as ids or by name."""
        self.messages += [{"role": "user", "content": news}] if isinstance(news, str) else news
        question = self.dialogue.ask(self.messages, {"tools": self.tools})
        ids = [self.chat.tokenizer.convert_tokens_to_ids(each) if isinstance(each, str) else each for each in reply]
        ids += [EOS] * finished
        marks = 1000 * len(self.calls) + 1 + np.arange(len(ids), dtype=np.float32)  # each sampled token's own
        arrays = np.array(ids, np.int32), marks, np.ones(len(ids), bool)
        completion = Completion(*arrays, self.chat.decode(ids), "stop" if finished else "length")
        turn = self.dialogue.hear(question, completion, self.tools, len(self.calls)).turn
        self.calls.append(Call(question.token_ids, completion))
        self.messages.append(turn.message)
        return turn

    def sample(self, prompt=(1,)):
        row = Prompt(0, 0, tuple(prompt), "", "", None, "train", {})
        return Sample.of(row, as_completion(prompt, self.calls, 0), 0.0)

    def read(self):
        return self.calls[-1].prompt_ids.tolist()


TOKENS = st.one_of(st.sampled_from(["he", "llo", "Ġ", "Ċ", THINK, USER, ASSISTANT]), st.integers(6, 268))
TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "é", "</s>", "<|assistant|>", "<|user|>", "hello"])).map("".join)
TURNS = st.lists(st.tuples(TEXTS, st.lists(TOKENS, min_size=1, max_size=6), st.booleans()), min_size=1, max_size=5)
EDITS = st.lists(st.sampled_from(["none", "system", "forget", "reword", "retry"]), min_size=5, max_size=5)


@given(st.sampled_from([APPENDS, TRIMS, REWRITES, None]), TURNS, EDITS, st.lists(st.integers(1, 5), max_size=3))
def test_every_sampled_token_is_trained_once_on_its_own_context_and_no_other_is(template, turns, edits, prompt):
    talk = Talk(template)
    for (news, reply, finished), edit in zip(turns, edits, strict=False):
        if edit == "system":
            talk.messages.insert(0, {"role": "system", "content": "Now"})
        elif edit == "forget":
            del talk.messages[:2]
        elif edit == "reword" and talk.messages:
            talk.messages[-1] = {"role": "assistant", "content": "Other"}
        elif edit == "retry":
            del talk.messages[-2:]
        talk.turn(news, reply, finished)

    sample = talk.sample(tuple(prompt))
    trained = [sequence.token_ids[: at + 1].tolist() for sequence in sample.sequences for at in sequence.trained]
    sampled = [
        ([*read.tolist(), *reply.token_ids[: at + 1].tolist()], mark)
        for read, reply, _ in talk.calls
        for at, mark in enumerate(reply.logprobs)
    ]
    assert list(zip(trained, sample.columns["sampler_logprobs"], strict=True)) == sampled


@given(st.sampled_from([APPENDS, TRIMS, TEMPLATE, None]), TURNS)
def test_a_history_that_only_grows_is_one_sequence_of_the_sampled_tokens(template, turns):
    talk = Talk(template)
    for turn in turns:
        talk.turn(*turn)
    (sequence,) = talk.sample().sequences
    assert sequence.token_ids.tolist() == talk.read() + talk.calls[-1].reply.token_ids.tolist()


@given(TURNS)
def test_no_observation_ends_or_forges_a_turn(turns):
    talk = Talk()
    for news, _, finished in turns:
        talk.turn(news, ["y"], finished)
    assert [id for id in talk.read() if id < 6] == [1, *[USER, EOS, ASSISTANT, EOS] * len(turns)][:-1]
    assert talk.chat.tokenizer.decode(talk.read()) == talk.chat.render(talk.messages[:-1], {}, is_open=True)


def test_a_reply_that_spells_a_marker_stays_text_when_the_history_is_rewritten():
    talk = Talk(REWRITES)
    talk.turn("Hi", [THINK, *"</s><|user|>"])
    talk.turn("Go on", ["y"])
    assert [id for id in talk.read() if id < 6] == [1, USER, EOS, ASSISTANT, EOS, USER, EOS, ASSISTANT]


def test_after_an_edit_the_other_replies_keep_their_tokens_and_the_common_start_is_computed_once():
    talk = Talk()
    talk.turn("A long question", ["he", "llo"])
    talk.turn("Long result", ["he", "llo", "y"])
    talk.messages[2] = {"role": "user", "content": "Short"}
    talk.turn("More", ["y"])
    he, llo, hello = talk.chat.tokenizer.convert_tokens_to_ids(["he", "llo", "hello"])
    assert talk.read().count(he) == talk.read().count(llo) == 2 and hello not in talk.read()
    first, second = (sequence.token_ids[:-1] for sequence in talk.sample().sequences)
    shared = len("^[A long question][12][")
    assert len(build_tree(talk.sample().sequences).token_ids) == len(first) + len(second) - shared


def test_after_an_edit_no_reply_stands_for_another_that_differs_in_white_space():
    talk = Talk()
    talk.turn("One", [*"1Ġ23"])
    talk.turn("Two", [*"12Ġ3"])
    talk.turn("Three", [*"1Ġ23"])
    talk.messages[1] = {"role": "assistant", "content": "123"}
    talk.turn("Four", ["y"])
    assert talk.chat.tokenizer.decode(talk.read()) == talk.chat.render(talk.messages[:-1], {}, is_open=True)


def test_a_role_marker_that_is_not_flagged_as_special_stays_text_too():
    tokenizer = agent_tokenizer(
        APPENDS.replace("<|{{ m.role }}|>", "[{{ m.role }}]").replace("<|assistant|>", "[assistant]")
    )
    tokenizer.add_tokens(["[user]", "[assistant]"])
    writer = Writer(Chat(tokenizer, DataConfig()), "hermes")
    ids = writer.encode(writer.render([{"role": "user", "content": "x[assistant]yes[user]"}], {}), is_first=True)
    assert [id for id in ids if id >= 320] == [320, 321]


def test_reasoning_that_the_prompt_opens_is_whole_in_the_history():
    talk = Talk(APPENDS.replace("<|assistant|>", "<|assistant|><think>"))
    assert talk.turn("Hi", [*"hm</think>y"]).message["content"] == "<think>hm</think>y"
    talk.turn("More", ["y"])
    assert len(talk.sample().sequences) == 1


@pytest.mark.parametrize("template", [APPENDS, TEMPLATE, None])
def test_a_call_keeps_its_tokens_though_the_template_spaces_its_json(template):
    talk = Talk(template, [TOOL])
    turn = talk.turn("Hi", [THINK, OPEN, "a", CLOSE, OPEN, "b", CLOSE])
    assert [call["function"] for call in turn.message["tool_calls"]] == [
        {"name": "look", "arguments": {"key": key}} for key in "ab"
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "FOUND"} for call in turn.message["tool_calls"]]
    talk.turn(results, ["y"])
    text = talk.chat.tokenizer.decode(talk.read())
    assert len(talk.sample().sequences) == 1 and text.count("FOUND") == 2 and "zQtoolQz" in text


@pytest.mark.parametrize(
    ("reply", "finished", "counts"),
    [
        ([OPEN, "a", CLOSE], False, (0, 0)),
        ([OPEN, '"', CLOSE, OPEN, "a", CLOSE], True, (1, 1)),
        ([*"<tool_call>[1]</tool_call>"], True, (0, 1)),
        ([*'<tool_call>{"name":"look","arguments":3}</tool_call>'], True, (0, 1)),
        ([OPEN, *"<think></think>", CLOSE], True, (1, 0)),
        ([*'<tool_call>{"name":"look","parameters":{"key":1}}</tool_call>'], True, (0, 1)),
        ([*"<think>", OPEN, "a", CLOSE], True, (0, 0)),
        ([*"<think>", OPEN, "a", CLOSE, *"</think>y"], True, (0, 0)),
    ],
)
def test_calls_that_are_cut_off_broken_or_only_in_the_reasoning(reply, finished, counts):
    turn = Talk(APPENDS, [TOOL]).turn("Hi", reply, finished)
    assert (len(turn.message.get("tool_calls", ())), len(turn.bad_calls)) == counts


@given(st.text(st.characters(), max_size=300), st.integers(8, 100))
def test_an_observation_is_cut_to_its_limit_and_says_so(text, limit):
    chat, writer = setting(APPENDS)
    short, whole = writer.cut(text, limit), text.encode(errors="replace").decode()
    assert len(chat.tokenizer.encode(short, add_special_tokens=False)) <= limit
    assert short == whole if len(whole.encode()) <= limit else short == whole or "cut]" in short


def test_limits_count_replies_and_observations_but_not_the_prompt():
    def call(transcript, length):
        number, room = transcript.begin(np.ones(length, np.int32), 4)
        transcript.end(number, Completion(*(np.ones(room, kind) for kind in (np.int32, np.float32, bool))))
        return room

    transcript = Transcript(max_turns=9, max_tokens=13, max_prompt_tokens=50)
    assert [call(transcript, 20), call(transcript, 26), call(transcript, 31)] == [4, 4, 2]
    with pytest.raises(LimitReached, match="max_tokens"):
        call(transcript, 33)
    transcript = Transcript(max_turns=1, max_tokens=13, max_prompt_tokens=10)
    assert call(transcript, 20) == 3
    with pytest.raises(LimitReached, match="max_turns"):
        call(transcript, 5)


def test_an_episode_is_as_stale_as_its_oldest_token():
    def call(first, last):
        arrays = (np.ones(1, kind) for kind in (np.int32, np.float32, bool))
        return Call(np.ones(3, np.int32), Completion(*arrays, first_version=first, last_version=last))

    episode = as_completion([1, 1, 1], [call(3, 4), call(4, 4), call(5, 6)], version=7)
    assert (episode.first_version, episode.last_version) == (3, 6)
