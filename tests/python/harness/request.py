"""One request as dense tensors: what the oracle is given, and what a batch is laid out from."""

from dataclasses import dataclass, replace

import torch

from harness import oracle
from harness.case import SCORES

# A whole number of tiles for every kernel.
HIDDEN_RUN = 768
# No power of two, no two alike, and far enough from 1 that a dropped one shows in FP8's bounds.
SCALES = {"q": 0.3, "k": 0.11, "v": 1.7, "out": 0.045}


@dataclass
class Request:
    q: torch.Tensor  # As stored, and [token, head, dim], like the next two.
    k: torch.Tensor
    v: torch.Tensor
    scales: dict  # For "q", "k", "v" and "out": float32 [token, head]
    first_key: int
    positions: torch.Tensor  # Of the queries.
    masks: list  # What each of the case's masks drew.
    first_row: int = 0

    @property
    def rows(self):
        return slice(self.first_row, self.first_row + len(self.q))

    def forget_keys(self):
        self.k, self.v, self.masks = self.k[:0], self.v[:0], []

    def chunk(self, begin, end):
        """These queries, with the keys up to the last of them. A custom mask is cut to match."""
        keys = len(self.k) - len(self.q) + end
        spans = dict.fromkeys(("q", "out"), slice(begin, end)) | dict.fromkeys("kv", slice(keys))
        return replace(
            self,
            **{name: getattr(self, name)[spans[name]] for name in "qkv"},
            scales={name: scales[spans[name]] for name, scales in self.scales.items()},
            positions=self.positions[begin:end],
            masks=[m[begin:end, :keys] if torch.is_tensor(m) else m for m in self.masks],
        )

    def real(self, name, device="cpu"):
        """The float64 values that "q", "k" or "v" stands for."""
        stored = getattr(self, name).to(device).double()
        return stored * self.scales[name][: len(stored), :, None].to(device)

    def mask(self, case):
        """What all of the masks allow, as [queries, keys]; None if there are none."""
        if not self.masks:
            return None
        pairs = zip(case.masks, self.masks, strict=True)
        lengths = len(self.q), len(self.k)
        return torch.stack([kind.visible(data, *lengths) for kind, data in pairs]).all(0)

    def unused_keys(self, case):
        """Flags the keys whose slots, scales and page ids the library may not depend on."""
        keys, positions = torch.arange(len(self.k)), self.positions - self.first_key
        unused = torch.zeros(len(keys), dtype=torch.bool)
        if case.window_left is not None and len(positions) > 0:
            unused |= keys < positions.min() - case.window_left
        if case.poison_hidden:
            seen = oracle.visibility(
                positions, keys, case.causal, case.window_left, self.mask(case)
            )
            for start in range(0, len(keys) - HIDDEN_RUN + 1, HIDDEN_RUN):
                unused[start : start + HIDDEN_RUN] |= ~seen[:, start : start + HIDDEN_RUN].any()
        return unused


def draw_request(case, queries, keys, generator, option_generator):
    """Standard normal values, which do not depend on the options, divided by their scales."""
    tokens = {"q": queries, "k": keys, "v": keys, "out": queries}
    real = {n: torch.randn(tokens[n], *case.row_shape(n), generator=generator) for n in "qkv"}
    SCORES[case.scores](real["q"], real["k"])
    if case.positive_values:
        real["v"].abs_()
    scales = {name: _draw_scales(case, name, n, option_generator) for name, n in tokens.items()}
    stored = (oracle.rounded(real[n] / scales[n][..., None], case.dtype_of(n)) for n in "qkv")
    return Request(
        *stored,
        scales,
        *_draw_positions(case, queries, keys, option_generator),
        [kind.draw(queries, keys, option_generator) for kind in case.masks],
    )


def head_scales(case, name):
    """The part of a scale that all tokens share, as [heads]."""
    heads, kind = case.row_shape(name)[0], case.scale_kind(name)
    if kind == "head":
        return SCALES[name] * 1.45 ** (torch.arange(heads) % 5 - 2.0)
    return torch.full((heads,), SCALES[name] if kind else 1.0)


def _draw_scales(case, name, tokens, generator):
    scales = head_scales(case, name).expand(tokens, -1)
    if not case.scales_by_token(name):
        return scales
    heads = scales.shape[1] if case.scale_kind(name) == "token" else 1
    return scales * 2 ** (4 * torch.rand(tokens, heads, generator=generator) - 2)


def _draw_positions(case, queries, keys, generator):
    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    kind = case.positions
    first_key = 0 if kind in (None, "first_query") else int(draw(0, case.first_key_limit))
    positions = first_key + torch.arange(keys - queries, keys)
    if kind in ("first_query", "both"):
        positions += draw(-70, 20)
    elif kind == "queries":
        positions = first_key + draw(keys - queries - 150, keys + 5, queries)
    return first_key, positions
