"""Names the difference between ranks that should be doing the same thing."""

import json
from collections.abc import Mapping, Sequence


def encode(facts: Mapping[str, str]) -> bytes:
    """One line, so that the concatenation of all ranks' can be split again."""
    return json.dumps(facts).encode() + b"\n"


def decode(gathered: bytes) -> list[Mapping[str, str]]:
    return list(map(json.loads, gathered.splitlines()))


def first_difference(by_rank: Sequence[Mapping[str, str]]) -> str | None:
    ours, *others = by_rank
    for subject, fact in ours.items():
        for rank, theirs in enumerate(others, start=1):
            if theirs.get(subject) != fact:
                both = f"{fact} on rank 0, but {theirs.get(subject)} on rank {rank}"
                return f"The ranks differ: {subject} is {both}."
    return None
