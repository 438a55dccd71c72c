"""A tiny model that is wired to think, call the tool `look` a few times and answer; and templates for it."""

import math

from tests.tiny import tiny_model, tiny_tokenizer

THINK, OPEN, CLOSE = "<think>hm</think>", '<tool_call>{"name":"look","arguments":{"key":"', '"}}</tool_call>'
# The chance of each token after another. `he`, `llo` and the three above are not how their text would be tokenised.
CHAIN = {
    "<|assistant|>": {THINK: 1},
    THINK: {OPEN: 0.75, "he": 0.25},
    OPEN: {"a": 0.5, "b": 0.5},
    "a": {CLOSE: 1},
    "b": {CLOSE: 1},
    CLOSE: {"</s>": 0.8, OPEN: 0.2},
    "he": {"llo": 0.5, "y": 0.5},
    "llo": {"</s>": 1},
    "y": {"</s>": 1},
}


def _template(content):
    return (
        "{{ bos_token }}{% if tools %}<|system|>{% for t in tools %}{{ t.function.name }}: "
        "{{ t.function.description }}{% endfor %}{{ eos_token }}{% endif %}{% for m in messages %}"
        "{% if m.role == 'tool' %}<|user|>= {{ m.content }}{% else %}<|{{ m.role }}|>{{ " + content + " }}{% endif %}"
        "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}{{ eos_token }}"
        "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


APPENDS = _template("m.content")
REWRITES = _template("(m.content or '').split('</think>')[-1]")  # it drops earlier reasoning


def agent_tokenizer(template=APPENDS):
    tokenizer = tiny_tokenizer([THINK, OPEN, CLOSE])
    tokenizer.chat_template = template
    return tokenizer


def save_tiny_agent(folder, chain=CHAIN):
    """Its layers are random, so the odds also depend on all that came before."""
    import torch

    model, tokenizer = tiny_model(tie_word_embeddings=False), agent_tokenizer()
    embedding, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    size = embedding.shape[1]
    embedding.normal_()
    for (token, odds), direction in zip(chain.items(), torch.linalg.qr(torch.randn(size, size)).Q, strict=False):
        embedding[tokenizer.convert_tokens_to_ids(token)] = direction * math.sqrt(size)
        head -= torch.outer(head @ direction, direction)
        for following, chance in odds.items():
            head[tokenizer.convert_tokens_to_ids(following)] += (22 + math.log(chance)) * direction / math.sqrt(size)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
