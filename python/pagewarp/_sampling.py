"""Tokens from logits or probabilities. The native library checks every tensor."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

from pagewarp import _allocate, _native, _tensors
from pagewarp._tensors import Tensor, TensorT

if TYPE_CHECKING:
    import torch

Kind = Literal["logits", "probs"]

_MAX_VOCABULARY = 1 << 20
_FILTERS = ("temperature", "top_k", "top_p", "min_p", "joint")
_RANDOM = ("seed", "offset", "advance")
_NAMES = {
    "sample": (
        *("scores", "kind", "rows", "out", "log_probs", "valid", "workspace"),
        *_FILTERS,
        *_RANDOM,
    ),
    "filter_scores": ("scores", "kind", "out", "out_kind", "valid", "workspace", *_FILTERS),
    "verify_drafts": (
        *("draft_probs", "draft_tokens", "target_probs", "out"),
        *("emitted", "accepted", "valid", "workspace"),
        *_RANDOM,
    ),
}
_OUTPUTS = frozenset({"log_probs", "valid", "emitted", "accepted"})
_GENERATOR_STEP = 4  # PyTorch's offsets are multiples of this.
_generator_lock = threading.Lock()


def sampling_workspace_bytes(
    rows: int, vocabulary: int, *, device: str | torch.device = "cuda"
) -> int:
    """What `sample`, `filter_scores` and `verify_drafts` need for so many rows or requests."""
    operation = "sampling_workspace_bytes"
    place = _native.device(*_tensors.parse_device(operation, device))
    return int(_native.function(operation)(place, rows, vocabulary))


def sample(
    scores: TensorT,
    *,
    kind: Kind = "logits",
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    joint: bool = False,
    rows: Tensor | None = None,
    seed: int | Tensor | torch.Generator | None = None,
    offset: int | Tensor = 0,
    advance: bool = False,
    out: TensorT | None = None,
    log_probs: Tensor | None = None,
    valid: Tensor | None = None,
    workspace: Tensor | None = None,
) -> TensorT:
    """Draws a token from each row, among those that pass every filter.

    A setting is a number, or a tensor with one element or one for each row: float32, but int32 or
    int64 for `top_k`. Equal scores stay or go together. On a GPU it only enqueues kernels.

    Args:
        scores: float32, float16 or bfloat16 [rows, vocabulary], of up to 2^20 tokens.
        kind: Whether they are logits, or probabilities, which need not sum to 1.
        temperature: Divides logits. 0 takes the first of the largest.
        top_k: A token passes if fewer than this many are likelier. 0 is no limit.
        top_p: It passes if the likelier ones hold less than this share of what `top_k` left.
        min_p: It passes if it is at least this many times as likely as the likeliest.
        joint: Whether `top_p` is a share of the whole row instead.
        rows: int32 or int64 [draws]: the row of each draw. None draws once from each.
        seed: An int, or int64 with one element or one for each draw. A `torch.Generator`, or None
            for the default one, gives fresh draws at each call and at each replay of a graph.
        offset: An int, or a tensor like `seed`. Each offset of a seed gives other draws.
        advance: Whether to add 1 to the tensor `offset` afterwards.
        out: int32 or int64 [draws]. None allocates it as int32.
        log_probs: float32 [draws]: receives each token's log-probability, after the temperature (1
            if greedy) and before the filters.
        valid: bool [draws]: receives False for a row that holds NaN or +inf, has nothing to draw,
            or does not exist. Its token is the first of its largest numbers, or else 0.
        workspace: Of any content; see `sampling_workspace_bytes`. None allocates it.

    Returns:
        `out`.

    Raises:
        ValueError: An argument has a wrong value, shape, stride or device.
        TypeError: An argument has a wrong type.
    """
    if out is None:
        draws = getattr(scores if rows is None else rows, "shape", ())[:1]
        out = _allocate.empty("sample", "scores", scores, draws, "int32")
    if workspace is None:
        workspace = _new_workspace(scores)
    tensors = (scores, kind, rows, out, log_probs, valid, workspace)
    random = _random_state("sample", scores, seed, offset, advance)
    _call("sample", (*tensors, temperature, top_k, top_p, min_p, joint, *random))
    return out


def filter_scores(
    scores: TensorT,
    *,
    kind: Kind = "logits",
    out_kind: Kind = "probs",
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
    min_p: float | Tensor = 0.0,
    joint: bool = False,
    out: TensorT | None = None,
    valid: Tensor | None = None,
    workspace: Tensor | None = None,
) -> TensorT:
    """Writes the distribution that `sample` draws from. With no filter it is a softmax.

    Args:
        scores: As for `sample`, like `kind`, the settings, `valid` and `workspace`.
        out_kind: "probs" sum to 1, and are NaN in an invalid row. "logits" are copied from
            `scores`, with -inf for each token that a valid row drops.
        out: Of the shape of `scores`, and of its type or float32. It may be `scores` itself. None
            allocates it with the type of `scores`.

    Returns:
        `out`.
    """
    if out is None:
        out = _allocate.rows("filter_scores", "scores", scores)
    if workspace is None:
        workspace = _new_workspace(scores)
    tensors = (scores, kind, out, out_kind, valid, workspace)
    _call("filter_scores", (*tensors, temperature, top_k, top_p, min_p, joint))
    return out


def verify_drafts(
    draft_probs: Tensor,
    draft_tokens: Tensor,
    target_probs: TensorT,
    *,
    seed: int | Tensor | torch.Generator | None = None,
    offset: int | Tensor = 0,
    advance: bool = False,
    out: TensorT | None = None,
    emitted: Tensor | None = None,
    accepted: Tensor | None = None,
    valid: Tensor | None = None,
    workspace: Tensor | None = None,
) -> TensorT:
    """Chain speculative sampling: drafts drawn from `draft_probs` give tokens of `target_probs`.

    Args:
        draft_probs: float32, float16 or bfloat16 [requests, n, vocabulary], for n up to 1024.
        draft_tokens: int32 or int64 [requests, n]. One outside the vocabulary ends the chain.
        target_probs: [requests, n + 1, vocabulary], of the type of `draft_probs`.
        seed: As for `sample`, like `offset`, `advance`, `valid` and `workspace`.
        out: int32 or int64 [requests, n + 1]. None allocates it as int32.
        emitted: int32 or int64 [requests]. The number of drafts in `out` is added to it.
        accepted: Likewise, the number of drafts that pass their own test, even after a refusal.

    Returns:
        `out`: the drafts before the first refusal, one new token, then -1s.
    """
    if out is None:
        shape = getattr(target_probs, "shape", ())[:2]
        out = _allocate.empty("verify_drafts", "target_probs", target_probs, shape, "int32")
    if workspace is None:
        workspace = _new_workspace(target_probs)
    tensors = (draft_probs, draft_tokens, target_probs, out, emitted, accepted, valid, workspace)
    random = _random_state("verify_drafts", target_probs, seed, offset, advance)
    _call("verify_drafts", (*tensors, *random))
    return out


def _call(operation: str, arguments: Sequence[Any]) -> None:
    function = _native.function(operation)
    try:
        function(*arguments)
    except Exception as error:
        named = dict(zip(_NAMES[operation], arguments, strict=True))
        written = _OUTPUTS | {"offset"} if named.get("advance") else _OUTPUTS
        _tensors.call_again(operation, function, _NAMES[operation], arguments, error, written)


@functools.lru_cache(maxsize=256)
def _gpu_workspace_bytes(rows: int, vocabulary: int) -> int:
    return sampling_workspace_bytes(rows, vocabulary, device="cuda:0")


def _new_workspace(scores: Any) -> Tensor | None:
    """None where there is no need or no way; the native call then says what is wrong, if any."""
    if not _tensors.is_torch_gpu_tensor(scores):
        return None
    shape = scores.shape
    if len(shape) < 2 or not 1 <= shape[-1] <= _MAX_VOCABULARY:
        return None
    size = _gpu_workspace_bytes(shape[0], shape[-1])
    workspace: Tensor = scores.new_empty(size, dtype=sys.modules["torch"].uint8)
    return workspace


def _random_state(
    operation: str, scores: Any, seed: Any, offset: Any, advance: bool
) -> tuple[Any, Any, bool]:
    torch = sys.modules.get("torch")
    if seed is not None and not (torch and isinstance(seed, torch.Generator)):
        return _signed(seed), _signed(offset), advance
    if not (isinstance(offset, int) and offset == 0) or advance:
        raise ValueError(f"{operation}: offset or advance is set; they need an int or tensor seed")
    if torch and isinstance(scores, torch.Tensor):
        return *_from_generator(operation, torch, scores, seed), False
    if seed is not None:
        raise TypeError(f"{operation}: seed is a torch.Generator; it needs PyTorch tensors")
    return int.from_bytes(os.urandom(8), "little", signed=True), 0, False


def _signed(number: Any) -> Any:
    """An unsigned 64-bit int as the signed one with its bits. Anything else is left alone."""
    return number - (1 << 64) if isinstance(number, int) and number >> 63 == 1 else number


def _from_generator(operation: str, torch: Any, scores: Any, generator: Any) -> tuple[Any, int]:
    """A seed and an offset that no other use of the generator gets."""
    device = scores.device
    if generator is not None and generator.device.type != device.type:
        raise ValueError(
            f"{operation}: the generator is on {generator.device}; it must be on {device}"
        )
    if not scores.is_cuda or torch.cuda.is_current_stream_capturing():
        # A graph would freeze numbers, but PyTorch advances its own kernels at each replay.
        return scores.new_empty(1, dtype=torch.int64).random_(generator=generator), 0
    if generator is None:
        generator = torch.cuda.default_generators[device.index]
    with _generator_lock:
        offset = generator.get_offset()
        generator.set_offset(offset + _GENERATOR_STEP)
    return _signed(generator.initial_seed()), offset
