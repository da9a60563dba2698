"""Few combinations of options, among which every pair of values occurs, or as many as can."""

import random
from itertools import combinations, product

_CANDIDATES = 8  # Tried for each row of `spread`.


def pairwise(options, seed=0):
    """`options` maps each name to its values. Returns a list of dicts, the same for one seed."""
    rng, choices = random.Random(seed), _choices(options)
    missing = _all_pairs(choices)
    rows = []
    while missing:
        rows.append(_complete(min(missing), choices, missing, rng))
        missing -= set(combinations(rows[-1], 2))
    return [_named(row, options) for row in rows]


def spread(options, count, seed=0):
    """`count` dicts, each with many pairs that no earlier one has. With none left, it restarts."""
    rng, choices = random.Random(seed), _choices(options)
    missing, rows = set(), []
    while len(rows) < count:
        missing = missing or _all_pairs(choices)
        starts = rng.choices(sorted(missing), k=_CANDIDATES)
        candidates = [_complete(start, choices, missing, rng) for start in starts]
        rows.append(max(candidates, key=lambda row: len(missing & set(combinations(row, 2)))))
        missing -= set(combinations(rows[-1], 2))
    return [_named(row, options) for row in rows]


def _choices(options):
    return [[(axis, i) for i in range(len(values))] for axis, values in enumerate(options.values())]


def _all_pairs(choices):
    return {pair for a, b in combinations(choices, 2) for pair in product(a, b)}


def _complete(pair, choices, missing, rng):
    """Gives each other axis the value that adds the most missing pairs."""
    row = list(pair)
    for axis in rng.sample(range(len(choices)), len(choices)):
        if all(axis != taken for taken, _ in row):
            row.append(_best_choice(rng.sample(choices[axis], len(choices[axis])), row, missing))
    return sorted(row)


def _best_choice(choices, row, missing):
    return max(choices, key=lambda new: sum(tuple(sorted((new, old))) in missing for old in row))


def _named(row, options):
    return {name: values[i] for (name, values), (_, i) in zip(options.items(), row, strict=True)}
