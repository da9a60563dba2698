"""What a test asks for: the lengths, types, layouts and options of one batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = (E4M3, E5M2)
SCALE_KINDS = ("number", "tensor", "head", "token", "token-all-heads")
POSITION_KINDS = ("first_query", "first_key", "both", "queries")


@dataclass(frozen=True)
class Variant:
    """A user's C++, beside the same hooks in Python. `oracle.attend` says what those take."""

    source: str
    arguments: dict = field(default_factory=dict)  # name: a tensor, or (number, type name)
    softmax: bool = True
    score: Callable | None = None
    keep: Callable | None = None
    total: Callable | None = None
    output: Callable | None = None


@dataclass(frozen=True)
class Case:
    requests: list  # (queries, keys) of each request
    heads: tuple = (4, 2)  # query, KV
    head_dim: int = 128
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    out_dtype: torch.dtype | None = None
    index: str = "lists"  # "lists", "table", "ragged", or "single": one request and no plan
    page_size: int = 16
    layout: str = "NHD"
    views: str = "plain"  # "plain"; "fused": slices of QKV and KV tensors; "odd": unlike strides
    margin: int = 0  # Entries that no request owns, before and after those that one does.
    scores: str = "normal"  # A key of SCORES.
    positive_values: bool = False  # Sums of these grow, which shows a short accumulator.
    with_lse: bool = True
    workspace: float = 1  # 0 is the minimum, and 1 the preferred size.
    headroom: int = 1  # The plan's maxima, as a multiple of the batch.
    batch_invariant: bool = False
    seed: int = 0

    causal: bool = True
    hint: bool | None = None  # What the schedule is told, if not `causal`.
    scale: float | None = None
    window_left: int | None = None
    window_hint: bool = True  # Whether the schedule is told of the window.
    soft_cap: float | None = None
    alibi: bool | str = False  # True for the standard slopes, or "given": 0 with zero scores.
    sinks: bool = False  # The second head's is -inf.
    rope: tuple | None = None  # theta, scale
    positions: str | None = None  # One of POSITION_KINDS.
    first_key_limit: int = 3000  # A request's first key is drawn from below this position.
    masks: tuple = ()  # Of the classes in masks.py.
    poison_hidden: bool = False  # Aligned runs of keys that no query sees count as unused.
    q_scale: str | None = None  # Each is one of SCALE_KINDS.
    k_scale: str | None = None
    v_scale: str | None = None
    out_scale: str | None = None
    variant: Variant | None = None

    @property
    def paged(self):
        return self.index in ("lists", "table")

    def dtype_of(self, name):
        """Of "q", "k", "v" or "out", with the library's defaults."""
        if name == "out":
            return self.out_dtype or (torch.bfloat16 if self.dtype in FP8 else self.dtype)
        return self.dtype if name == "q" else self.kv_dtype or self.dtype

    def row_shape(self, name):
        """(heads, dim) of "q", "k", "v" or "out"."""
        dim = self.head_dim if name in "qk" else self.value_dim or self.head_dim
        return self.heads[name in "kv"], dim

    def scale_kind(self, name):
        return getattr(self, f"{name}_scale")

    def scales_by_token(self, name):
        return self.scale_kind(name) in ("token", "token-all-heads")


def cases(**named):
    """Runs a test once for each keyword, with its value as `case`."""
    return pytest.mark.parametrize("case", named.values(), ids=list(named))


def _zero(q, k):
    q.zero_()
    k.zero_()


def _large(q, k):
    q *= 8
    k *= 4


def _far_below_zero(q, k):
    """Lower than the constants that get added to scores in place of a real mask."""
    _zero(q, k)
    q[..., 0], k[..., 0] = 64, -2048


def _ramp(nats):
    """Scores change by this much from the first key to the last, so the running maximum moves."""

    def shape(q, k):
        q[..., 0] = 8
        k[..., 0] = torch.linspace(0, nats * math.sqrt(k.shape[-1]) / 8, len(k))[:, None]

    return shape


SCORES = {
    "normal": lambda q, k: None,
    "zero": _zero,
    "large": _large,
    "far-below-zero": _far_below_zero,
    "rising": _ramp(25),
    "falling": _ramp(-25),
    "rising-steeply": _ramp(300),
    "falling-steeply": _ramp(-300),
}
