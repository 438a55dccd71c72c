"""`builtin:office`: questions that only lookups in a row's own directory can answer, for `agent_quickstart`."""

import random
from typing import Any

SIZES = {"test": 300, "train": 2000}
NAMES = """Alice Ben Carl Dana Emma Frank Grace Henry Ivy Jack Kate Leo Mary Nick Olga Paul Rose Sam Tina Victor
    Wendy Zoe Adam Beth Chris David Eve Fred George Helen"""
SYSTEM = "Look things up with boss(name) or room(name), then answer."
# The longer one comes last. The other way round, the model copies the one hop and never tries two.
EXAMPLES = [
    *("Which room is Joe in?", "room(Joe)", "Joe is in room 57.", "Answer: 57"),
    *("Which room is Tom's boss in?", "boss(Tom)", "Tom's boss is Ann."),
    *("room(Ann)", "Ann is in room 12.", "Answer: 12"),
]


def office_rows(split: str) -> list[dict[str, Any]]:
    rng = random.Random(f"office {split}")
    return [_row(rng) for _ in range(SIZES[split])]


def _row(rng: random.Random) -> dict[str, Any]:
    people = rng.sample(NAMES.split(), 6)
    rooms = dict(zip(people, map(str, rng.sample(range(100, 1000), len(people))), strict=True))
    bosses = {name: rng.choice([other for other in people if other != name]) for name in people}
    name = people[0]
    who, answer = rng.choice([(name, rooms[name]), (f"{name}'s boss", rooms[bosses[name]])])
    turns = [*EXAMPLES, f"Which room is {who} in?"]
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return {
        "prompt": [{"role": "system", "content": SYSTEM}, *messages],
        "answer": answer,
        "rooms": rooms,
        "bosses": bosses,
    }
