"""Seeded damage to JSON documents and to files."""

import copy
import os
import random

# EDGERUN_FUZZ_ROUNDS=100 runs each fuzz test a hundred times as long.
ROUNDS = int(os.environ.get("EDGERUN_FUZZ_ROUNDS", "1"))
_ODD_VALUES = [None, True, -1, 0, 1, 3, 2**31, 2**64, 10**400, 0.5, 1e308, float("nan"), "", "object", "\ud800", [], {}]
_ODD_BYTES = [b"\0", b"\xff", b"\n", b"\r", b'"', b",", b"[" * 3000, b"9" * 5000, b"-", b"nan", b"1e999", b" ", b"="]


def _places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def damaged_documents(document, count):
    """Mostly values of the right type from elsewhere in the document, which get past a check of types."""
    rng = random.Random(0)
    for _ in range(count * ROUNDS):
        damaged = copy.deepcopy(document)
        places = list(_places(damaged))
        (parent, key), kind = rng.choice(places), rng.random()
        alike = [other[name] for other, name in places if type(other[name]) is type(parent[key])]
        if kind < 0.15:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(rng.choice(_ODD_VALUES if kind < 0.45 else alike))
        yield damaged


def damaged_bytes(data, count):
    rng = random.Random(0)
    for _ in range(count * ROUNDS):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 3)):
            start, other = (rng.randrange(len(damaged) + 1) for _ in range(2))
            piece = rng.choice([b"", rng.randbytes(1), rng.randbytes(1), rng.choice(_ODD_BYTES), data[other:][:20]])
            damaged[start : start + rng.choice([0, 1, 1, 1, 8, len(data)])] = piece
        yield bytes(damaged)
