"""The benchmark's cases, scaled down until the CPU does them at once."""

from dataclasses import replace

from pagewarp.bench._cases import AttentionCase, CostCase
from pagewarp.bench._deepseek_cases import IndexerCase, MlaCase, TopKCase
from pagewarp.bench._layer_cases import LayerCase, RopeCase
from pagewarp.bench._moe_cases import MoeCase
from pagewarp.bench._sampling_cases import SamplingCase


def _cut(size, most):
    """It keeps its remainder by 128, on which the rules of alignment depend."""
    return size if size <= most + 128 else most + size % 128


def small(case):
    """Types, heads, options and the widths of rows stay as they are."""
    match case:
        case AttentionCase():
            ends = (
                case.requests if len(case.requests) < 3 else (*case.requests[:2], case.requests[-1])
            )
            requests = tuple((min(q, 19), min(q, 19) + _cut(k - q, 0)) for q, k in ends)
            return replace(case, requests=requests, window_left=case.window_left and 5)
        case CostCase():
            return replace(case, batch=small(case.batch))
        case MlaCase():
            sizes = {"requests": min(case.requests, 2), "queries": min(case.queries, 3)}
            return replace(case, **sizes, keys=_cut(case.keys, 128), slots=case.slots and 70)
        case IndexerCase(shape=old):
            sizes = {"requests": min(old.requests, 2), "tokens": min(old.tokens, 9), "keys": 192}
            return replace(case, shape=replace(old, **sizes, picks=old.picks and 40))
        case TopKCase() | SamplingCase():
            return replace(case, rows=min(case.rows, 2))
        case LayerCase() | RopeCase():
            return replace(case, tokens=min(case.tokens, 3))
        case MoeCase():
            widths = {"width": _cut(case.width, 128), "inner_width": _cut(case.inner_width, 128)}
            return replace(case, **widths, tokens=min(case.tokens, 5), experts=case.picks + 2)
    widths = {"channels": _cut(case.channels, 128), "depth": _cut(case.depth, 512)}
    return replace(case, **widths, tokens=min(case.tokens, 20))
