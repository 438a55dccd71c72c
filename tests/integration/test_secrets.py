"""Made-up keys in every place that one comes from: none reaches the model, a worker that needs none, or the disk."""

import asyncio
import functools
import json
import os
import threading
from contextlib import contextmanager, suppress
from hashlib import sha1
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import yaml

from rayrl import load_config, redaction
from rayrl.cluster.placement import Resources, place_actors
from rayrl.cluster.supervision import Supervisor
from rayrl.config.cluster import ClusterConfig
from rayrl.errors import UserError
from rayrl.monitoring.report import write_report
from rayrl.process import actor_process
from rayrl.sessions import wiring
from rayrl.storage import path_of
from tests.integration.commands import Command, last_step, rayrl, read_jsonl
from tests.integration.episodes import ROWS, one_episode, scripted
from tests.tiny_vision import as_file, random_image

PLACES = ["option", "query", "login", "data", "variable", "hub", "source", "module"]
KEYS = {place: f"made-up-{place}-{number:04}" for number, place in enumerate(PLACES, 7301)}

CODE = '''
import os, sys, time

CLIENT = dict(api_key="{module}")


def look(key: str) -> str:
    """Opens a door."""
    print("look has", os.environ["WEATHER_TOKEN"], "and", os.environ.get("HF_TOKEN"))
    raise ConnectionError(f"429 for {{os.environ['WEATHER_TOKEN']}} and {{CLIENT['api_key']}}")


def grade(completion, judge_token, url, database):
    api_key = "{source}"
    for piece in ("grade has " + judge_token[:9], judge_token[9:] + " ", os.environ["HF_TOKEN"] + "\\n"):
        os.write(2, piece.encode())
        time.sleep(0.01)
    said = " ".join([judge_token, url, database, api_key, os.environ["HF_TOKEN"]])
    print(said)
    if completion.endswith("hey"):
        raise ValueError(said)
    return {{"score": len(completion) % 3, "why": said}}
'''


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_run_that_is_killed_has_left_no_key(tiny_agent, tmp_path):
    (tmp_path / "mine.py").write_text(CODE.format(**KEYS))
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": row["prompt"]}) for row in ROWS))
    arguments = {
        "judge_token": KEYS["option"],
        "url": f"https://grader.invalid/score?code={KEYS['query']}",
        "database": f"postgres://me:{KEYS['login']}@db.invalid/x",
    }
    env = {"WEATHER_TOKEN": KEYS["variable"], "HF_TOKEN": KEYS["hub"], "no_proxy": "127.0.0.1"}
    run = tmp_path / "run"
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)) as address:
        config = {
            **{"algo": "grpo", "output_dir": "run", "max_steps": 1000, "model.name": tiny_agent},
            **{"data.path": f"{address}/rows.jsonl?sig={KEYS['data']}", "data.eval_path": "rows.jsonl"},
            **{"agent.tools": "mine.py:look", "agent.max_turns": 2, "rollout.engine": "transformers"},
            "reward": {"functions": "mine.py:grade", "kwargs": {"grade": arguments}, "pass_env": "HF_TOKEN"},
            "sampling": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": 12},
            **{"eval.max_prompts": 4, "checkpoint.every": 1, "checkpoint.snapshot_every": 1, "cluster.threads": 1},
            "reward.num_workers": 1,
            "reward.trial": False,  # what the reward printed there would be on the terminal
        }
        (tmp_path / "task.yaml").write_text(yaml.safe_dump(config))
        with rayrl(tmp_path, "train", "--config", "task.yaml", env=env) as command:
            command.wait_until(lambda: last_step(run) >= 3)
            for process in command.processes():
                with suppress(psutil.Error):
                    process.kill()
    write_report([run])

    left = {str(path.relative_to(run)): path.read_bytes() for path in run.rglob("*") if path.is_file()}
    left["the terminal"] = command.output.encode()
    assert [(name, place) for name, data in left.items() for place, key in KEYS.items() if key.encode() in data] == []

    assert {"checkpoints", "snapshots", "eval", "tb", "code.json"} <= {name.partition("/")[0] for name in left}
    assert b"grade has *** ***\n" in left["logs/reward-0.log"]
    assert b"look has *** and None" in left["logs/rollout-0.log"]
    completions = [each for row in read_jsonl(run / "samples.jsonl") for each in row["completions"]]
    assert "429 for *** and ***" in str([each["messages"] for each in completions])
    assert "?code=*** postgres://me:***@" in str([each.get("notes") for each in completions])


class Game:
    def reset(self):
        return f"Welcome, {os.environ['WEATHER_TOKEN']}."

    def step(self, action):
        return f"{'.' * 90} {os.environ['WEATHER_TOKEN']} {'.' * 900}", 0.0, False


async def agent(base_url, api_key, model, prompt):
    from openai import AsyncOpenAI

    said = f"429 for {os.environ['WEATHER_TOKEN']}"
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        messages = [*prompt, {"role": "tool", "content": said}, {"role": "user", "content": said}]
        await client.chat.completions.create(model=model, messages=messages)
    return 1


class Executor:
    async def execute(self, prompt, hf_tokenizer, llm_engine, sampling_params, **_):
        ids = hf_tokenizer.encode(prompt, add_special_tokens=False)
        for _ in range(3):
            ids += (await llm_engine.generate(ids, sampling_params)).outputs[0].token_ids
            ids += hf_tokenizer.encode(f"429 for {os.environ['WEATHER_TOKEN']}.", add_special_tokens=False)
        return {"reward": 1}


@pytest.mark.parametrize("given", [{"environment": Game}, {"agent": agent}, {"environment": Executor}])
def test_the_model_reads_no_key(tiny_agent, monkeypatch, given):
    monkeypatch.setenv("WEATHER_TOKEN", KEYS["variable"])
    options = {"agent.max_turns": 3, "agent.max_observation_tokens": 220}
    found = one_episode(tiny_agent, scripted("No"), options, **given)
    assert not found.episode.failed and all(start == 0 for start, _ in found.completion.branches)
    assert "***" in found.last_read and "made-" not in found.last_read + str(found.episode.messages)


def test_a_task_may_show_its_keys(tiny_agent, monkeypatch):
    monkeypatch.setenv("WEATHER_TOKEN", KEYS["variable"])
    found = one_episode(tiny_agent, scripted("No"), {"agent.mask_secrets": False}, environment=Game)
    assert KEYS["variable"] in found.last_read


def own_secrets():
    return [name for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY") if name in os.environ]


class Curious:
    def step(self, action):
        return f"I have {own_secrets()}", 0.0, False


def curious(completion):
    return {"score": 1, "has": str(own_secrets())}


def test_workers_have_only_the_secrets_that_are_passed_on(tiny_agent, monkeypatch, caplog):
    for name in ("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "WANDB_API_KEY"):
        monkeypatch.setenv(name, KEYS["hub"])
    options = {"agent.max_turns": 2, "agent.pass_env": "WANDB_API_KEY", "reward.api_key_env": "HF_TOKEN"}
    with caplog.at_level("INFO", "rayrl"):
        found = one_episode(tiny_agent, scripted("No"), options, environment=Curious, rewards=curious)
    assert "I have ['WANDB_API_KEY']" in found.last_read and found.scored.notes[0]["curious/has"] == "['HF_TOKEN']"
    assert "HF_TOKEN. If they need one, name it in agent.pass_env" in caplog.text


class Gallery:
    def step(self, action):
        return [{"type": "image", "image": "memory://gallery/a.png"}], 1.0, action == "Done"


def test_an_image_in_a_store_is_read_by_the_actor(tiny_vlm):
    """Only the actor's process can reach this store, as only it has a real one's keys."""
    path_of("memory://gallery/a.png").write_bytes(as_file(random_image(1)))
    rows = [{"prompt": "Look.", "image": random_image(0)}]
    replies = iter(["No", "Done"])
    found = one_episode(tiny_vlm(), lambda request: next(replies), rows=rows, environment=Gallery)
    assert not found.episode.failed and len(found.completion.images) == 1


def test_openrlhfs_form_gets_a_gated_tokenizer_without_the_token(tiny_agent, tmp_path):
    without_token = []

    class Hub(SimpleHTTPRequestHandler):
        def do_GET(self):
            file = Path(tiny_agent, self.path.partition("?")[0].rpartition("/")[2])
            is_file, is_known = "/resolve/" in self.path, self.headers["Authorization"] == f"Bearer {KEYS['hub']}"
            body = file.read_bytes() if is_file and file.is_file() else b"[]" if "/tree/" in self.path else None
            without_token.extend([] if is_known or "gated" not in self.path else [self.path])
            self.send_response(401 if not is_known else 200 if body else 404)
            headers = {
                "X-Repo-Commit": "0" * 40,
                "ETag": sha1(body or b"").hexdigest(),
                "Content-Length": len(body or b""),
            }
            for name, value in (headers | {"X-Error-Code": "EntryNotFound" if is_known else "GatedRepo"}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if body and self.command == "GET" else b"")

        do_HEAD = do_GET

    program = (
        "from tests.integration.test_secrets import *; "
        "print('score', one_episode('me/gated', scripted('No'), environment=Executor).score)"
    )
    with serving(Hub) as address:
        env = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "HF_TOKEN": KEYS["hub"]}
        env |= {"WEATHER_TOKEN": KEYS["variable"], "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_XET": "1"}
        with Command(tmp_path, "-c", program, env=env) as command:
            assert "score 1" in command.finish() and without_token == []


def test_a_node_that_cannot_see_the_logs_hands_its_output_over(tmp_path, monkeypatch):
    redaction.remember(KEYS["option"])
    with patch("ray.util.get_node_ip_address"), patch.object(actor_process, "Gauge"), patch("os.dup2"):
        with patch.object(actor_process, "logger"):
            actor = actor_process.ActorProcess("learner-0", tmp_path / "logs")
        with pytest.raises(UserError, match="cannot see"):
            actor._copy_output(tmp_path / "logs")
        monkeypatch.setenv(actor_process.LOGS_ARE_LOCAL, "1")
        actor._copy_output(tmp_path / "logs")
    monkeypatch.setattr(actor_process, "MAX_RELAYED_BYTES", 4)
    actor._copier.communicate(f"one {KEYS['option']} two\n".encode())
    (tmp_path / "logs").mkdir()

    async def main():
        async def watch():
            while news := actor._report()[0]:
                supervisor.tell(news)

        await (supervisor := Supervisor(ClusterConfig())).watch(watch())
        await supervisor.close()

    asyncio.run(main())
    actor._spool[1].close()
    assert (tmp_path / "logs/learner-0.log").read_text() == "one *** two\n"


def test_a_run_is_refused_where_it_is_placed_on_public_addresses():
    """Ray is not started, and nothing is sent to these."""
    nodes = [
        {"NodeID": name, "NodeManagerAddress": ip} for name, ip in enumerate(["10.0.0.1", "10.0.0.2", "11.22.33.44"])
    ]

    async def place(*used):
        config = load_config(None, {"cluster.device": "cpu"})
        with patch.object(wiring, "ray") as ray:
            ray.nodes.return_value = nodes
            ray.util.placement_group_table.return_value = {"bundles_to_node_id": dict(enumerate(used))}
            async with wiring.reserve(config, place_actors(config, Resources((8, 8), (0, 0)))):
                pass

    asyncio.run(place(0, 1))
    with pytest.raises(UserError, match=r"11\.22\.33\.44"):
        asyncio.run(place(0, 2))
