"""What `scaled_gemm` refuses, and how it says so."""

import re

import pytest
import torch

from pagewarp._gemm import scaled_gemm


def int8(*shape):
    return torch.zeros(shape, dtype=torch.int8)


def fp8(*shape):
    return int8(*shape).view(torch.float8_e4m3fn)


def int32(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


FP8 = {"a": fp8(4, 256), "weights": fp8(16, 256)}
OUT = half(4, 16)
SCALES = torch.ones(16)
WRONG_VALUES = [
    ({"a": int8(256)}, "a has shape [256]; it must be [tokens, depth]"),
    ({"weights": int8(16, 128)}, "it must be [channels, depth=256]"),
    ({"weights": int8(12, 256)}, "the number of channels is 12; it must be a multiple of 8"),
    ({"a": int8(4, 24), "weights": int8(8, 24)}, "the depth is 24; it must be a multiple of 16"),
    ({"a": int8(4, 0), "weights": int8(8, 0)}, "the depth is 0; it must be from 16 to 65536"),
    ({"a": int8(1, 65552), "weights": int8(8, 65552)}, "the depth is 65552"),
    ({"a": int8(1, 256).expand((1 << 24) + 1, 256), "out": OUT}, "the number of tokens is"),
    ({"a": int8(1, 256).expand(4, 256)}, "a has rows of 256 with stride 0; they must not overlap"),
    ({"a": int8(4, 264)[:, :256]}, "each row must be aligned to 16 bytes"),
    ({"a": int8(4, 272)[:, 8:264]}, "a starts 8 bytes past a multiple of 16"),
    ({"weights": int8(256, 16).T}, "its last axis must have stride 1"),
    ({"out": half(4, 8)}, "out has shape [4, 8]; it must be [tokens=4, channels=16]"),
    ({"out": half(1, 16).expand(4, 16)}, "out has rows of 16 with stride 0"),
    ({"out": OUT, "workspace": OUT}, "workspace starts at the same address as out"),
    ({"weight_scales": SCALES, "workspace": SCALES}, "the same address as weight_scales"),
    ({"out": OUT, "bias": OUT[0]}, "out starts at the same address as bias"),
    ({"workspace": int8(64)[4:]}, "workspace starts 4 bytes past a multiple of 16"),
    ({"a_scales": torch.ones(3)}, "a_scales has shape [3]; it must be one value, [tokens=4] or"),
    ({"weight_scales": torch.ones(1, 16)}, "weight_scales has shape [1, 16]"),
    ({"weight_scales": torch.ones(1, 2)}, "or for FP8 [ceil(channels / 128), ceil(depth / 128)]"),
    (FP8 | {"a_scales": torch.ones(4, 2)}, "unless weight_scales is for blocks too"),
    (FP8 | {"weight_scales": torch.ones(1, 2)}, "it must be [tokens=4, blocks of depth=2]"),
    ({"bias": half(8)}, "bias has shape [8]; it must be [channels=16]"),
    ({"a_zeros": int32(4)}, "a_zeros is given without weight_sums"),
    ({"a_zeros": int32(2), "weight_sums": int32(16)}, "a_zeros has shape [2]"),
    ({"weight_sums": int32(1)}, "weight_sums has shape [1]; it must be [channels=16]"),
]
WRONG_TYPES = [
    ({"a": half(4, 256)}, "a has dtype float16; it must be float8_e4m3fn or int8"),
    ({"a": [1]}, "a is of type list; it must be a tensor"),
    ({"weights": fp8(16, 256)}, "weights has dtype float8_e4m3fn; it must be int8"),
    ({"weights": None}, "weights is"),
    ({"a_scales": half(4)}, "a_scales has dtype float16; it must be float32"),
    ({"a_scales": 0.5}, "a_scales is"),
    ({"out": torch.zeros(4, 16)}, "out has dtype float32; it must be float16 or bfloat16"),
    ({"out_dtype": torch.float32}, "is float32; it must be float16 or bfloat16"),
    ({"out": OUT, "out_dtype": torch.bfloat16}, "it must be out_dtype, bfloat16"),
    ({"bias": half(16), "out_dtype": "bfloat16"}, "bias has dtype float16; it must be bfloat16"),
    ({"weight_sums": int32(16).long()}, "weight_sums has dtype int64; it must be int32"),
    (FP8 | {"weight_sums": int32(16)}, "only int8 has zero points"),
    ({"fast_sums": "yes"}, "fast_sums is"),
]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [(ValueError, *row) for row in WRONG_VALUES] + [(TypeError, *row) for row in WRONG_TYPES],
)
def test_refusal(kind, changes, message):
    with pytest.raises(kind, match=f"scaled_gemm: .*{re.escape(message)}"):
        scaled_gemm(**{"a": int8(4, 256), "weights": int8(16, 256)} | changes)
