"""Rotary position embeddings whose frequencies depend on the length of the input."""

from typing import Any, NamedTuple


class RopeSwitch(NamedTuple):
    kind: str
    length: int  # beside a longer sequence, every row of a batch gets other frequencies


def rope_switch(model_config: Any) -> RopeSwitch | None:
    """Returns the length at which LongRoPE or dynamic RoPE changes its frequencies, in any kind of layer;
    None without them."""
    text = model_config.get_text_config()
    given = getattr(text, "rope_parameters", None) or {}
    switches = []
    for rope in (given, *(each for each in given.values() if isinstance(each, dict))):
        kind = rope.get("rope_type", "")
        if kind == "longrope":
            length = rope.get("original_max_position_embeddings", text.max_position_embeddings)
            switches.append(RopeSwitch(kind, length))
        elif "dynamic" in kind:
            switches.append(RopeSwitch(kind, text.max_position_embeddings))
    return min(switches, key=lambda switch: switch.length, default=None)
