"""Seeded changes to JSON values and to bytes, which keep most of the structure."""

import copy
import json

INTEGERS = (
    *(0, 1, 2, 3, 7, 8, 16, 32, 64, 100, 128, 256, 512, 1024, -1),
    *(2**power + step for power in (14, 16, 20, 22, 30, 31, 32, 63, 64) for step in (-1, 0)),
    *(-(2**31), -(2**63), 10**30, 10**400),
)
_OTHERS = (
    *(None, True, False, 0.5, 8.0, -0.0, 1e-320, 1e308, *map(float, ("nan", "inf", "-inf"))),
    *("", "8", "false", "\0", "a\nb", "\x1b[2J", "\ud800", "é", "x" * 5000, [], {}, [[]], [1, 2]),
)
# Stand-ins for what `json.dumps` cannot write.
_SPELLED = {
    "<digits>": "9" * 5000,
    "<exponent>": "1e99999",
    **{f"<depth {n}>": "[" * n + "]" * n for n in (500, 950, 1400, 9900, 20_000)},
}
_BYTES = (b"\0", b"\n", b"\r", b"\xff", b"\xef\xbb\xbf", *(bytes([c]) for c in b"\"'\\#,{[-. "))


def places(value):
    """Every member and item, as its container and its key."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated_json(draw, samples):
    """The text of a sample with a few values replaced or removed."""
    value = copy.deepcopy(draw.choice(samples))
    known = [(key, parent[key]) for sample in samples for parent, key in places(sample)]
    for _ in range(draw.choice((1, 1, 2, 3))):
        if not (found := list(places(value))):
            break
        parent, key = draw.choice(found)
        kind = draw.random()
        if kind < 0.08:
            del parent[key]
        elif kind < 0.3:
            parent[key] = copy.deepcopy(draw.choice((*_OTHERS, *_SPELLED)))
        elif kind < 0.8 and type(parent[key]) is int:
            parent[key] = draw.choice(INTEGERS)
        else:  # What the same key holds elsewhere is often valid.
            parent[key] = copy.deepcopy(draw.choice([v for k, v in known if k == key] or [0]))
    text = json.dumps(value)
    for name, spelling in _SPELLED.items():
        text = text.replace(f'"{name}"', spelling)
    return text


def saved(draw, text):
    """The bytes of a file, now and then in another encoding, cut off or with a stray byte."""
    data = text.encode(draw.choice(("utf-8",) * 8 + ("utf-8-sig", "utf-16")))
    at, kind = draw.randrange(len(data) + 1), draw.random()
    if kind < 0.03:
        return data[:at]
    return data[:at] + draw.choice(_BYTES) + data[at + draw.randrange(2) :] if kind < 0.1 else data
