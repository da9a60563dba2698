"""Sampling in plain float64, a chi-square test, and the calls on any target."""

import math
from typing import NamedTuple

import torch

from pagewarp import _sampling

TRIES = 4
RESIDUAL_PICK = TRIES + 1 + 1024


def row_probs(scores, kind="logits", temperature=1.0):
    scores = scores.double()
    if kind == "logits":
        return ((scores - scores.max()) / (temperature or 1.0)).softmax(0)
    return scores.clamp(min=0) / scores.clamp(min=0).sum()


def row_filtered(
    scores, kind="logits", temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, joint=False, slack=0.0
):
    """The probabilities, and which tokens stay. `slack` loosens top-p and min-p."""
    probs = row_probs(scores, kind, temperature)
    if temperature == 0:
        return probs, torch.arange(len(scores)) == scores.double().argmax()
    ranked, order = scores.double().sort(descending=True)
    likelier = torch.searchsorted(-ranked, -scores.double())
    stays = likelier < top_k if top_k > 0 else torch.ones_like(likelier, dtype=torch.bool)
    if top_p < 1:
        above = torch.cat([torch.zeros(1), probs[order].cumsum(0)])[likelier]
        stays &= (above < (top_p + slack) * (1 if joint else probs[stays].sum())) | (likelier == 0)
    return probs, stays & ((probs >= min_p * (1 - 10 * slack) * probs.max()) | (likelier == 0))


def distribution(scores, **settings):
    probs, stays = row_filtered(scores, **settings)
    return probs * stays / probs[stays].sum()


def settings_of_row(settings, row):
    return {k: v[row].item() if torch.is_tensor(v) else v for k, v in settings.items()}


def philox(counter, key):
    """Philox4x32-10, on Python's ints."""
    (a, b, c, d), (low, high) = counter, key
    for _ in range(10):
        first, second = divmod(0xD2511F53 * a, 1 << 32), divmod(0xCD9E8D57 * c, 1 << 32)
        a, b, c, d = second[0] ^ b ^ low, second[1], first[0] ^ d ^ high, first[1]
        low, high = (low + 0x9E3779B9) % (1 << 32), (high + 0xBB67AE85) % (1 << 32)
    return a, b, c, d


def fraction(seed, offset, place, number):
    words = [divmod(value % (1 << 64), 1 << 32)[::-1] for value in (offset, seed)]
    a, b, _, _ = philox((*words[0], place, 1 << 31 | number), words[1])
    return (a << 32 | b) / 2**64


def tokens_at(weights, share):
    """The tokens whose part of the cumulative weight comes within rounding of `share`."""
    ends = torch.tensor([share - 1e-6, share + 1e-6], dtype=torch.float64)
    first, last = torch.searchsorted(weights.cumsum(0) / weights.sum(), ends).tolist()
    return [i for i in range(first, min(last + 1, len(weights))) if weights[i] > 0]


def possible_tokens(scores, seed, offset, place, **settings):
    """The token of a draw, and any others that rounding in float32 could give in its place."""
    tokens = set()
    has_top_k = 0 < settings.get("top_k", 0) < len(scores)
    for slack in (0, -3e-6, 3e-6):
        probs, stays = row_filtered(scores, **settings, slack=slack)
        for number in range(TRIES if has_top_k else 0, TRIES + 1):
            weights = probs * stays if number == TRIES else probs
            near = tokens_at(weights, fraction(seed, offset, place, number))
            tokens |= {i for i in near if stays[i]}
            if all(stays[i] for i in near):
                break
    return tokens


def chi_square_p_value(tokens, probs):
    """Pearson's test. The least likely tokens share bins, so that each expects at least 10."""
    counts = torch.bincount(tokens.long(), minlength=len(probs)).double()
    if counts[probs == 0].sum() > 0:
        return 0.0
    expected, order = (probs * len(tokens)).sort()
    bins, seen, due = [], 0.0, 0.0
    for count, expectation in zip(counts[order].tolist(), expected.tolist(), strict=True):
        seen, due = seen + count, due + expectation
        if due >= 10:
            bins.append((seen, due))
            seen = due = 0.0
    bins[-1] = (bins[-1][0] + seen, bins[-1][1] + due)
    assert len(bins) > 1, "one bin tests nothing"
    statistic = sum((seen - due) ** 2 / due for seen, due in bins)
    halves = torch.tensor([(len(bins) - 1) / 2, statistic / 2], dtype=torch.float64)
    return torch.special.gammaincc(*halves).item()


def generator(seed):
    return torch.Generator().manual_seed(seed)


def logits(rows, vocabulary, seed=0, dtype=torch.float32, spread=3.0):
    return (spread * torch.randn(rows, vocabulary, generator=generator(seed))).to(dtype)


def padded(tensor, lead, trail):
    """The same rows, with NaN before and after each."""
    *outer, columns = tensor.shape
    storage = tensor.new_full((*outer, lead + columns + trail), math.nan)
    storage[..., lead : lead + columns] = tensor
    return storage[..., lead : lead + columns]


def bits(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


class Draws(NamedTuple):
    tokens: torch.Tensor
    log_probs: torch.Tensor
    valid: torch.Tensor


class Verified(NamedTuple):
    tokens: torch.Tensor
    emitted: torch.Tensor
    accepted: torch.Tensor
    valid: torch.Tensor


def workspace_for(target, scores):
    size = _sampling.sampling_workspace_bytes(len(scores), scores.shape[-1], device=target.device)
    return target.poisoned_bytes(size)


def _placed(target, arguments):
    return {k: target.put(v) if torch.is_tensor(v) else v for k, v in arguments.items()}


def _poisoned_flags(count):
    return torch.full((count,), 7, dtype=torch.uint8).view(torch.bool)


def _flags(target, placed):
    flags = target.get(placed).view(torch.uint8)
    assert (flags <= 1).all()
    return flags == 1


def sample(target, scores, seed=1, out_dtype=torch.int32, **arguments):
    draws = len(arguments.get("rows", scores))
    outputs = {
        "out": torch.full((draws,), -7, dtype=out_dtype),
        "log_probs": torch.full((draws,), math.inf),
        "valid": _poisoned_flags(draws),
    }
    placed = _placed(target, arguments | outputs | {"seed": seed})
    _sampling.sample(target.put(scores), **placed, workspace=workspace_for(target, scores))
    tokens = target.get(placed["out"])
    assert ((tokens >= 0) & (tokens < scores.shape[1])).all()
    return Draws(tokens, target.get(placed["log_probs"]), _flags(target, placed["valid"]))


def filter_scores(target, scores, out=None, **arguments):
    """The output, and which rows are valid."""
    out = torch.full(scores.shape, math.inf) if out is None else out
    placed = _placed(target, arguments | {"out": out, "valid": _poisoned_flags(len(scores))})
    source = placed["out"] if out is scores else target.put(scores)
    _sampling.filter_scores(source, **placed, workspace=workspace_for(target, scores))
    return target.get(placed["out"]), _flags(target, placed["valid"])


def verify_drafts(target, draft_probs, draft_tokens, target_probs, seed=1, **arguments):
    """The counters start from 100."""
    outputs = {
        "out": torch.full(target_probs.shape[:2], -7, dtype=draft_tokens.dtype),
        "emitted": torch.full((len(target_probs),), 100, dtype=torch.int32),
        "accepted": torch.full((len(target_probs),), 100),
        "valid": _poisoned_flags(len(target_probs)),
    }
    placed = _placed(target, arguments | outputs | {"seed": seed})
    inputs = map(target.put, (draft_probs, draft_tokens, target_probs))
    _sampling.verify_drafts(*inputs, **placed, workspace=workspace_for(target, target_probs))
    tokens, emitted, accepted = (target.get(placed[k]) for k in ("out", "emitted", "accepted"))
    return Verified(tokens, emitted - 100, accepted - 100, _flags(target, placed["valid"]))
