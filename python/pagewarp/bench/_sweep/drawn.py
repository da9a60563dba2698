"""Seeded shapes of real models, at odd lengths and batches of 1 to 1024."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal

from pagewarp.bench._cases import AttentionCase, Case
from pagewarp.bench._deepseek_cases import IndexerCase, IndexerShape, MlaCase, TopKCase
from pagewarp.bench._gemm_cases import GemmCase
from pagewarp.bench._layer_cases import LayerCase, RopeCase
from pagewarp.bench._moe_cases import MoeCase
from pagewarp.bench._packed_cases import PackedCase
from pagewarp.bench._requests import Requests
from pagewarp.bench._sampling_cases import SamplingCase
from pagewarp.bench._sparse_cases import SparseCase
from pagewarp.bench._sweep.models import LATENT_HEADS, MIXTURES, MODELS, Model
from pagewarp.bench._sweep.shape import E4M3, Shape, alike, family_of

_MOST_BATCH = 1024
_BLOCK = 128

# These keep a shape to a fraction of a second. A draw that is past one is made again.
_MOST_KV_VALUES = 1 << 29
_MOST_FLOPS = 1 << 39
_MOST_SCORES = 1 << 26
_MOST_INDEXER_KEYS = 1 << 21
_MOST_WEIGHTS = 1 << 28
_MOST_EXPERT_WEIGHTS = 3 << 29
_MOST_PACKED_EXPERT_WEIGHTS = 1 << 29  # They are packed on the CPU.

_LAYERS: tuple[
    tuple[Literal["rmsnorm", "add_rmsnorm", "silu", "quantize"], Literal["row", "group"] | None],
    ...,
] = (
    ("rmsnorm", None),
    ("add_rmsnorm", None),
    ("add_rmsnorm", "row"),
    ("silu", None),
    ("silu", "group"),
    ("quantize", "row"),
    ("quantize", "group"),
)


class _Dice(random.Random):
    def size(self, low: int, high: int) -> int:
        """Uniform in the logarithm."""
        return round(low * math.pow(high / low, self.random()))

    def batch(self) -> int:
        """The two ends come up often."""
        return self.choice([1, _MOST_BATCH, *[self.size(1, _MOST_BATCH)] * 10])

    def tokens(self) -> int:
        """Of a step that decodes, or less often of one with prompts."""
        return self.batch() if self.random() < 0.7 else self.size(_MOST_BATCH, 8192) | 1

    def length(self, low: int, high: int) -> int:
        return self.size(low, high) | 1

    def model(self) -> Model:
        return self.choice(self.choice(MODELS).shards())


_Draw = tuple[str, Case] | None  # The end of the name, and the case; None if it is too large.


def _decode(dice: _Dice) -> Requests:
    return alike(dice.batch(), 1, dice.length(64, 65536))


def _uneven_decode(dice: _Dice) -> Requests:
    longest = dice.size(512, 32768)
    return tuple((1, dice.length(16, longest)) for _ in range(dice.batch()))


def _verify(dice: _Dice) -> Requests:
    return alike(dice.size(1, 256), dice.size(2, 8), dice.length(256, 16384))


def _prompts(dice: _Dice) -> Requests:
    tokens = dice.length(32, 16384)
    return alike(dice.size(1, 32), tokens, tokens)


def _uneven_prompts(dice: _Dice) -> Requests:
    return tuple((n, n) for n in (dice.length(17, 4096) for _ in range(dice.size(2, 32))))


def _chunks(dice: _Dice) -> Requests:
    queries = dice.length(32, 2048)
    return alike(dice.size(1, 8), queries, queries + dice.size(512, 32768))


def _mixed(dice: _Dice) -> Requests:
    return _uneven_decode(dice) + _chunks(dice)[:2]


def _attention(
    lengths: Callable[[_Dice], Requests], dtype: str | None, kv_dtype: str | None, dice: _Dice
) -> _Draw:
    model, requests = dice.model(), lengths(dice)
    heads = model.query_heads, model.kv_heads, model.head_dim
    kv_values = 2 * model.kv_heads * model.head_dim * sum(keys for _, keys in requests)
    flops = 4 * model.query_heads * model.head_dim * sum(q * (k - q // 2) for q, k in requests)
    if kv_values > _MOST_KV_VALUES or flops > _MOST_FLOPS:
        return None
    ragged = [None] * 2 if min(requests)[0] > 8 else []
    page_size = dice.choice([1, 16, 16, 16, 32, 64, *ragged])
    dtype = dtype or dice.choice(["bfloat16"] * 5 + ["float16"])
    case = AttentionCase("", requests, *heads, None, dtype, kv_dtype, page_size)
    queries, keys = (max(part) for part in zip(*requests, strict=True))
    form = "" if len(set(requests)) == 1 else "-uneven"
    form += f"-page{page_size}" if page_size else "-ragged"
    form += "-fp16" if dtype == "float16" else ""
    return f"{model.name}-{len(requests)}x{queries}x{keys}{form}", case


def _mla(dice: _Dice) -> _Draw:
    count, queries, keys = dice.batch(), dice.choice([1, 1, 1, 2, 4]), dice.length(128, 65536)
    heads, fp8 = dice.choice(LATENT_HEADS), dice.random() < 0.25
    case = MlaCase("", count, queries, keys, heads, dice.choice([1, 16, 64, 64]), fp8=fp8)
    if count * keys * case.channels > _MOST_KV_VALUES:
        return None
    return f"h{heads}-{count}x{queries}x{keys}-page{case.page_size}" + "-fp8" * fp8, case


def _sparse_mla(dice: _Dice) -> _Draw:
    count, queries, keys = dice.batch(), dice.choice([1, 2]), dice.length(2048, 32768)
    heads, records = dice.choice(LATENT_HEADS), dice.random() < 0.3
    case = MlaCase("", count, queries, keys, heads, slots=2048, records=records)
    if count * keys * case.channels > _MOST_KV_VALUES:
        return None
    return f"h{heads}-{count}x{queries}x{keys}" + "-records" * records, case


def _indexer(picks: int, dice: _Dice) -> _Draw:
    count, tokens, keys = dice.batch(), dice.choice([1, 1, 2, 3, 4]), 64 * dice.length(40, 2048)
    fp4, heads = dice.random() < 0.3, dice.choice([32, 64, 64])
    if count * keys > _MOST_INDEXER_KEYS:
        return None
    shape = IndexerShape(count, keys, tokens, fp4, heads, picks=picks)
    return f"h{heads}-{count}x{tokens}x{keys}" + "-fp4" * fp4, IndexerCase("", shape)


def _top_k(dice: _Dice) -> _Draw:
    rows, columns = dice.batch(), dice.length(256, 262144)
    k, dtype = dice.choice([1, 8, 50, 512, 2048]), dice.choice(["float32", "float32", "bfloat16"])
    if rows * columns > _MOST_SCORES or k >= columns:
        return None
    return f"k{k}-{rows}x{columns}-{dtype}", TopKCase("", rows, columns, k, dtype)


def _sampling(filters: bool, dice: _Dice) -> _Draw:
    model, rows = dice.choice(MODELS), dice.batch()
    top_k, top_p = dice.choice([0, 0, 0, 20, 50, 200, 1000]), dice.choice([0.8, 0.9, 0.95])
    dtype = "float32" if filters else dice.choice(["float32", "float32", "bfloat16"])
    if rows * model.vocabulary > _MOST_SCORES:
        return None
    case = SamplingCase("", rows, top_k, top_p, model.vocabulary, dtype, filters)
    return f"{model.name}-k{top_k}-p{top_p}-b{rows}-{dtype}", case


def _layer(dice: _Dice) -> _Draw:
    model, tokens, (operation, fp8) = dice.model(), dice.tokens(), dice.choice(_LAYERS)
    width = model.inner_width if operation == "silu" else model.width
    if tokens * width > _MOST_SCORES or (fp8 == "group" and width % _BLOCK):
        return None
    name = operation.replace("_", "-") + (f"-fp8{fp8}" if fp8 else "")
    return f"{name}-{model.name}-{tokens}x{width}", LayerCase("", operation, tokens, width, fp8)


def _rope(dice: _Dice) -> _Draw:
    model, tokens, appends = dice.model(), dice.tokens(), dice.random() < 0.5
    case = RopeCase("", tokens, appends, appends, model.query_heads, model.kv_heads, model.head_dim)
    return f"{model.name}-{tokens}" + "-append" * appends, case


def _product(make: Callable[[int, int, int], Case], depth_step: int, dice: _Dice) -> _Draw:
    model, tokens = dice.model(), dice.tokens()
    matrix, (channels, depth) = dice.choice(list(model.matrices().items()))
    weights = channels * depth
    if weights > _MOST_WEIGHTS or 2 * tokens * weights > _MOST_FLOPS or depth % depth_step:
        return None
    return f"{model.name}-{matrix}-{tokens}x{channels}x{depth}", make(tokens, channels, depth)


def _experts(kind: str, dice: _Dice) -> _Draw:
    mixture, tokens = dice.choice(dice.choice(MIXTURES).shards()), dice.tokens()
    name, experts, picks, width, inner = mixture
    most = _MOST_PACKED_EXPERT_WEIGHTS if kind == "w4a16" else _MOST_EXPERT_WEIGHTS
    if 3 * experts * width * inner > most or 6 * tokens * picks * width * inner > _MOST_FLOPS:
        return None
    if kind != "bf16" and (width % _BLOCK or inner % _BLOCK):
        return None
    return f"{name}-{tokens}", MoeCase(kind, tokens, experts, picks, width, inner)


# Each label seeds its own draws, so that changing one line leaves the other lines' shapes.
_DRAWS: dict[str, tuple[int, Callable[[_Dice], _Draw]]] = {
    "decode": (24, partial(_attention, _decode, None, None)),
    "uneven decode": (8, partial(_attention, _uneven_decode, None, None)),
    "verify": (10, partial(_attention, _verify, None, None)),
    "prompts": (16, partial(_attention, _prompts, None, None)),
    "uneven prompts": (6, partial(_attention, _uneven_prompts, None, None)),
    "chunks": (6, partial(_attention, _chunks, None, None)),
    "mixed": (12, partial(_attention, _mixed, None, None)),
    "fp8 prompts": (5, partial(_attention, _prompts, E4M3, E4M3)),
    "fp8kv prompts": (4, partial(_attention, _prompts, "bfloat16", E4M3)),
    "fp8kv decode": (8, partial(_attention, _decode, "bfloat16", E4M3)),
    "mla": (16, _mla),
    "sparse mla": (8, _sparse_mla),
    "indexer": (10, partial(_indexer, 0)),
    "select": (4, partial(_indexer, 2048)),
    "top-k": (16, _top_k),
    "sample": (18, partial(_sampling, False)),
    "filter": (8, partial(_sampling, True)),
    "layer": (26, _layer),
    "rope": (10, _rope),
    "fp8": (24, partial(_product, partial(GemmCase, "fp8"), 16)),
    "int8": (8, partial(_product, partial(GemmCase, "int8"), 16)),
    "fp8block": (10, partial(_product, partial(GemmCase, "fp8block"), _BLOCK)),
    "w4a16": (18, partial(_product, PackedCase, _BLOCK)),
    "sparse fp8": (5, partial(_product, partial(SparseCase, "fp8"), 16)),
    "sparse w4": (5, partial(_product, partial(SparseCase, "w4"), _BLOCK)),
    "bf16 experts": (14, partial(_experts, "bf16")),
    "fp8block experts": (6, partial(_experts, "fp8block")),
    "w4a16 experts": (4, partial(_experts, "w4a16")),
}


def drawn_shapes() -> list[Shape]:
    """The families take turns, so that a run that is cut short has some of each."""
    lists = [list(_shapes(label, count, draw)) for label, (count, draw) in _DRAWS.items()]
    return [shape for turn in itertools.zip_longest(*lists) for shape in turn if shape]


def _shapes(label: str, count: int, draw: Callable[[_Dice], _Draw]) -> Iterator[Shape]:
    dice = _Dice(label)
    names: dict[Case, str] = {}
    while len(names) < count:
        if drawn := draw(dice):
            names.setdefault(drawn[1], drawn[0])
    return (Shape(f"{family_of(case)}-{name}", case, "drawn") for case, name in names.items())
