"""Few combinations of options, among which every pair of values occurs."""

import random
from itertools import combinations, product


def pairwise(options, seed=0):
    """`options` maps each name to its values. Returns a list of dicts, the same for one seed."""
    rng = random.Random(seed)
    names = list(options)
    choices = [[(axis, i) for i in range(len(options[name]))] for axis, name in enumerate(names)]
    missing = {pair for a, b in combinations(choices, 2) for pair in product(a, b)}
    rows = []
    while missing:
        row = list(min(missing))
        for axis in rng.sample(range(len(names)), len(names)):
            if all(axis != taken for taken, _ in row):
                row.append(
                    _best_choice(rng.sample(choices[axis], len(choices[axis])), row, missing)
                )
        row.sort()
        missing -= set(combinations(row, 2))
        rows.append({names[axis]: options[names[axis]][i] for axis, i in row})
    return rows


def _best_choice(choices, row, missing):
    return max(choices, key=lambda new: sum(tuple(sorted((new, old))) in missing for old in row))
