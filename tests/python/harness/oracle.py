"""Attention in plain float64, and the comparisons against it. Nothing here uses the library."""

import math

import torch

BOUNDS = {torch.bfloat16: 0.005, torch.float16: 0.001}


def attend(q, k, v, *, causal, scale=None):
    """Returns the output and the log-sum-exp of one request, from [token, head, dim] tensors."""
    (queries, heads, dim), (keys, kv_heads, _) = q.shape, k.shape
    q = q.double().transpose(0, 1).reshape(kv_heads, heads // kv_heads * queries, dim)
    k, v = k.double().transpose(0, 1), v.double().transpose(0, 1)
    scores = (q @ k.transpose(1, 2)).view(heads, queries, keys) * (scale or 1 / math.sqrt(dim))
    if causal:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril(keys - queries)
        scores = scores.masked_fill(~visible, -math.inf)
    lse = scores.logsumexp(-1)
    weights = torch.where(scores == -math.inf, 0.0, (scores - lse[..., None]).exp())
    out = weights.view(kv_heads, q.shape[1], keys) @ v
    return out.view(heads, queries, dim).transpose(0, 1), lse.transpose(0, 1)


def assert_rows_close(actual, exact, bound, what="out"):
    """Each row's relative L2 error is under `bound`; a row that should be zero is exactly zero."""
    assert actual.shape == exact.shape, f"{what} is {actual.shape}, not {exact.shape}"
    assert exact.numel() > 0, f"{what}: nothing to compare"
    distance, size = (actual.double() - exact).norm(dim=-1), exact.norm(dim=-1)
    errors = torch.where(distance == 0, 0.0, distance / size)
    _assert_all(errors < bound, f"{what}: relative error must be under {bound}", errors)


def assert_lse_close(actual, exact, bound, what="lse"):
    """A difference of `bound` in the logarithm is that relative error in the sum."""
    assert actual.shape == exact.shape, f"{what} is {actual.shape}, not {exact.shape}"
    assert exact.numel() > 0, f"{what}: nothing to compare"
    close = torch.isclose(actual.double(), exact, atol=bound, rtol=2e-6)
    _assert_all(close, f"{what}: difference must be under {bound}", actual.double() - exact)


def assert_same_bits(first, second):
    assert first.numel() > 0, "nothing to compare"
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    _assert_all(bits(first) == bits(second), "bits must be equal", first.double() - second.double())


def bits(tensor):
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32}[tensor.itemsize])


def _assert_all(good, rule, values):
    """Says where the failures lie along each axis, which often names the guilty tile or warp."""
    if good.all():
        return
    places = (~good).nonzero()
    first = tuple(places[0].tolist())
    spans = ", ".join(f"{int(axis.min())}..{int(axis.max())}" for axis in places.T)
    raise AssertionError(
        f"{rule}; {len(places)} of {good.numel()} fail, within [{spans}]; "
        f"the first is {float(values[first]):.4g} at {list(first)}; "
        f"{int(values[~good].isnan().sum())} are NaN"
    )
