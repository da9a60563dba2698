"""`flashinfer.sampling`. Draws follow FlashInfer's distributions, but not its random numbers.

Results always repeat, so `deterministic`, `is_deterministic` and `enable_pdl` change nothing. Only
`check_nan` waits for the GPU. With `indices`, filters belong to rows and seeds to draws.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from pagewarp import _sampling

__all__ = [
    "chain_speculative_sampling",
    "min_p_sampling_from_probs",
    "sampling_from_logits",
    "sampling_from_probs",
    "softmax",
    "top_k_mask_logits",
    "top_k_renorm_prob",
    "top_k_renorm_probs",
    "top_k_sampling_from_probs",
    "top_k_top_p_sampling_from_logits",
    "top_k_top_p_sampling_from_probs",
    "top_p_renorm_prob",
    "top_p_renorm_probs",
    "top_p_sampling_from_probs",
]

Integers = torch.Tensor | int
Reals = torch.Tensor | float
Samples = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def sampling_from_logits(
    logits: torch.Tensor,
    indices: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Integers | None = None,
    offset: Integers | None = None,
) -> torch.Tensor:
    """One draw from each row's softmax: int32, or of the type of `indices`."""
    operation = "sampling_from_logits"
    if check_nan:
        _refuse_nan(operation, "logits", logits)
    draws = _Draws(logits, indices, generator, seed, offset)
    return draws.from_logits()


def sampling_from_probs(
    probs: torch.Tensor,
    indices: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Integers | None = None,
    offset: Integers | None = None,
    return_valid: bool = False,
) -> Samples:
    """One draw from each row, and with `return_valid` whether that row was valid."""
    operation = "sampling_from_probs"
    if check_nan:
        _refuse_nan(operation, "probs", probs)
    draws = _Draws(probs, indices, generator, seed, offset)
    return draws.from_probs(return_valid)


def top_p_sampling_from_probs(
    probs: torch.Tensor,
    top_p: Reals,
    indices: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Integers | None = None,
    offset: Integers | None = None,
    return_valid: bool = False,
) -> Samples:
    """Draws among the tokens whose likelier tokens hold less than `top_p`."""
    operation = "top_p_sampling_from_probs"
    if check_nan:
        _refuse_nan(operation, "probs", probs)
    draws = _Draws(probs, indices, generator, seed, offset)
    return draws.from_probs(return_valid, top_p=_reals(top_p))


def top_k_sampling_from_probs(
    probs: torch.Tensor,
    top_k: Integers,
    indices: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Integers | None = None,
    offset: Integers | None = None,
    return_valid: bool = False,
) -> Samples:
    """Draws among the tokens that have fewer than `top_k` likelier ones."""
    operation = "top_k_sampling_from_probs"
    if check_nan:
        _refuse_nan(operation, "probs", probs)
    draws = _Draws(probs, indices, generator, seed, offset)
    return draws.from_probs(return_valid, top_k=_integers(top_k))


def min_p_sampling_from_probs(
    probs: torch.Tensor,
    min_p: Reals,
    indices: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Integers | None = None,
    offset: Integers | None = None,
    return_valid: bool = False,
) -> Samples:
    """Draws among the tokens that are at least `min_p` times as likely as the likeliest."""
    operation = "min_p_sampling_from_probs"
    if check_nan:
        _refuse_nan(operation, "probs", probs)
    draws = _Draws(probs, indices, generator, seed, offset)
    return draws.from_probs(return_valid, min_p=_reals(min_p))


def top_k_top_p_sampling_from_logits(
    logits: torch.Tensor,
    top_k: Integers,
    top_p: Reals,
    indices: torch.Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Integers | None = None,
    offset: Integers | None = None,
) -> torch.Tensor:
    """Both filters. `top_p` is a share of what `top_k` left, or if 'joint' of the whole row."""
    operation = "top_k_top_p_sampling_from_logits"
    if check_nan:
        _refuse_nan(operation, "logits", logits)
    draws = _Draws(logits, indices, generator, seed, offset)
    return draws.from_logits(
        top_k=_integers(top_k), top_p=_reals(top_p), joint=_is_joint(operation, filter_apply_order)
    )


def top_k_top_p_sampling_from_probs(
    probs: torch.Tensor,
    top_k: Integers,
    top_p: Reals,
    indices: torch.Tensor | None = None,
    filter_apply_order: str = "top_k_first",
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    check_nan: bool = False,
    seed: Integers | None = None,
    offset: Integers | None = None,
    return_valid: bool = False,
) -> Samples:
    """As `top_k_top_p_sampling_from_logits`, from probabilities."""
    operation = "top_k_top_p_sampling_from_probs"
    if check_nan:
        _refuse_nan(operation, "probs", probs)
    draws = _Draws(probs, indices, generator, seed, offset)
    return draws.from_probs(
        return_valid,
        top_k=_integers(top_k),
        top_p=_reals(top_p),
        joint=_is_joint(operation, filter_apply_order),
    )


def top_p_renorm_probs(
    probs: torch.Tensor, top_p: Reals, is_deterministic: bool = False
) -> torch.Tensor:
    """The distribution that `top_p_sampling_from_probs` draws from, as float32."""
    out = probs.new_empty(probs.shape, dtype=torch.float32)
    return _sampling.filter_scores(_rows(probs), kind="probs", top_p=_reals(top_p), out=out)


def top_k_renorm_probs(probs: torch.Tensor, top_k: Integers) -> torch.Tensor:
    """The distribution that `top_k_sampling_from_probs` draws from, in the type of `probs`."""
    return _sampling.filter_scores(_rows(probs), kind="probs", top_k=_integers(top_k))


top_p_renorm_prob = top_p_renorm_probs
top_k_renorm_prob = top_k_renorm_probs


def top_k_mask_logits(logits: torch.Tensor, top_k: Integers) -> torch.Tensor:
    """A copy with -inf for each logit that has `top_k` or more larger ones."""
    return _sampling.filter_scores(_rows(logits), out_kind="logits", top_k=_integers(top_k))


def softmax(
    logits: torch.Tensor, temperature: Reals | None = None, enable_pdl: bool | None = None
) -> torch.Tensor:
    """Of `logits / temperature`, as float32. A temperature of 0 gives a one-hot row."""
    out = logits.new_empty(logits.shape, dtype=torch.float32)
    heat = 1.0 if temperature is None else _reals(temperature)
    return _sampling.filter_scores(_rows(logits), temperature=heat, out=out)


def chain_speculative_sampling(
    draft_probs: torch.Tensor,
    draft_token_ids: torch.Tensor,
    target_probs: torch.Tensor,
    maybe_output_accepted_token_num: torch.Tensor | None = None,
    maybe_output_emitted_draft_token_num: torch.Tensor | None = None,
    deterministic: bool = True,
    generator: torch.Generator | None = None,
    seed: Integers | None = None,
    offset: Integers | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The tokens, padded with -1, and both counters, to which this call's counts are added."""
    if draft_probs.dtype != target_probs.dtype:
        draft_probs, target_probs = draft_probs.float(), target_probs.float()
    accepted, emitted = (
        target_probs.new_zeros(target_probs.shape[:1], dtype=torch.int32)
        if given is None
        else given
        for given in (maybe_output_accepted_token_num, maybe_output_emitted_draft_token_num)
    )
    tokens = _sampling.verify_drafts(
        _rows(draft_probs),
        draft_token_ids,
        _rows(target_probs),
        accepted=accepted,
        emitted=emitted,
        **_random_state(generator, seed, offset),
    )
    return tokens, accepted, emitted


class _Draws(NamedTuple):
    scores: torch.Tensor
    indices: torch.Tensor | None
    generator: torch.Generator | None
    seed: Integers | None
    offset: Integers | None

    def from_logits(self, **filters: Any) -> torch.Tensor:
        return self._sample("logits", **filters)

    def from_probs(self, return_valid: bool, **filters: Any) -> Samples:
        if not return_valid:
            return self._sample("probs", **filters)
        draws = (self.scores if self.indices is None else self.indices).shape[:1]
        valid = self.scores.new_empty(draws, dtype=torch.bool)
        return self._sample("probs", valid=valid, **filters), valid

    def _sample(self, kind: _sampling.Kind, **arguments: Any) -> torch.Tensor:
        out = None if self.indices is None else self.indices.new_empty(self.indices.shape)
        arguments |= _random_state(self.generator, self.seed, self.offset)
        return _sampling.sample(
            _rows(self.scores), kind=kind, rows=self.indices, out=out, **arguments
        )


def _random_state(
    generator: torch.Generator | None, seed: Integers | None, offset: Integers | None
) -> dict[str, Any]:
    if seed is None:
        return {"seed": generator}
    return {"seed": seed, "offset": 0 if offset is None else offset}


def _rows(scores: torch.Tensor) -> torch.Tensor:
    if scores.dtype is torch.float64:
        scores = scores.float()
    return scores if scores.stride()[-1:] == (1,) else scores.contiguous()


def _reals(setting: Reals) -> Reals:
    return setting.float() if isinstance(setting, torch.Tensor) else setting


def _integers(setting: Integers) -> Integers:
    if isinstance(setting, torch.Tensor) and setting.dtype is not torch.int64:
        return setting.int()
    return setting


def _is_joint(operation: str, order: str) -> bool:
    if order not in ("top_k_first", "joint"):
        raise ValueError(
            f"{operation}: filter_apply_order is {order!r}; it must be 'top_k_first' or 'joint'"
        )
    return order == "joint"


def _refuse_nan(operation: str, name: str, scores: torch.Tensor) -> None:
    if scores.isnan().any():
        raise ValueError(f"{operation}: {name} holds NaN, which check_nan refuses")
