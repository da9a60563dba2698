"""Stored samples of each format version. They are never rewritten: every release must open them.

tests/runtime/cache_entry_test.cc opens the sample of a cache entry.
"""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from harness.checkpoints import Layer
from harness.sparse import FP8, pack_pruned

import pagewarp
from pagewarp import _trace

DATA = Path(__file__).parent / "data"
ROOT = Path(__file__).parents[2]
CHANNEL, COLUMN, GROUP = torch.arange(24)[:, None], torch.arange(64), torch.arange(2)
NUMBERS = (CHANNEL * 37 + COLUMN * COLUMN * 11 + CHANNEL * COLUMN // 3) % 251
# Each of the six ways to keep two of four columns.
PAIRS = torch.tensor([0b0011, 0b0101, 0b0110, 0b1001, 0b1010, 0b1100])
KEPT = (PAIRS[(CHANNEL + COLUMN // 4) % 6] >> COLUMN % 4) % 2 == 1


def layer(bits, dtype, *, zeros=False, act_order=False, group_size=32):
    """No value depends on a random generator."""
    groups = GROUP[: 64 // group_size]
    scales = ((CHANNEL + 1) * (groups + 2) / 64).to(dtype)
    points = (CHANNEL * 5 + groups * 3) % (1 << bits) if zeros else None
    order = COLUMN % 2 if act_order else COLUMN // group_size
    return Layer(bits, group_size, NUMBERS % (1 << bits), scales, points, order, act_order)


def dense(*arguments, **options):
    made = layer(*arguments, **options)
    return made.pack(), made.exact()


def experts():
    made = layer(4, torch.bfloat16, group_size=64)
    made.codes = torch.stack([made.codes, 15 - made.codes])
    made.scales = torch.stack([made.scales, 2 * made.scales])
    return made.pack(), made.exact()


def sparse_int4(dtype, zeros):
    made = layer(4, dtype, zeros=zeros)
    made.codes = made.codes.where(KEPT, made.zeros[:, made.groups] if zeros else 8)
    return pack_pruned(made), made.exact()


def sparse_fp8():
    values, scales = ((NUMBERS - 125) / 16 * KEPT).to(FP8), (CHANNEL + 1) / 8
    return pagewarp.pack_sparse_fp8(values, scales), values.double() * scales


# By file: the kind, and how to make the same weights today along with their exact values.
PACKED = {
    "int4": ("int4", lambda: dense(4, torch.float16, zeros=True, act_order=True)),
    "int4-experts": ("int4", experts),
    "int8": ("int8", lambda: dense(8, torch.bfloat16)),
    "int8-zeros": ("int8", lambda: dense(8, torch.float16, zeros=True, group_size=64)),
    "sparse-fp8": ("sparse_fp8", sparse_fp8),
    "sparse-int4": ("sparse_int4", lambda: sparse_int4(torch.bfloat16, zeros=False)),
    "sparse-int4-zeros": ("sparse_int4", lambda: sparse_int4(torch.float16, zeros=True)),
}


def stored(name):
    data = np.fromfile(DATA / f"packed-v1-{name}.bin", np.uint8)
    return pagewarp.PackedWeights(torch.from_numpy(data))


@pytest.mark.parametrize("name", PACKED)
def test_packed_weights_of_version_1_unpack(name):
    kind, make = PACKED[name]
    weights, (fresh, exact) = stored(name), make()
    assert (weights.kind, weights.dtype, weights.shape) == (kind, fresh.dtype, exact.shape)
    assert torch.equal(weights.unpack().double(), exact)
    assert torch.equal(fresh.data, weights.data), "other bytes need another version of the format"


@pytest.mark.parametrize("name", [name for name in PACKED if "experts" not in name])
def test_packed_weights_of_version_1_multiply(name):
    weights, exact = stored(name), PACKED[name][1]()[1]
    out = pagewarp.packed_gemm(torch.eye(64).to(getattr(torch, weights.dtype)), weights)
    assert torch.equal(out, exact.T.to(out.dtype))


@pytest.mark.parametrize("version", range(1, _trace.VERSION + 1))
def test_trace_is_read_whole(version):
    path = DATA / f"trace-v{version}.jsonl"
    records = [json.loads(line) for line in path.read_text().splitlines()]
    calls = _trace.read_trace(path)
    assert [call.fields | {"version": version, "device": "cuda"} for call in calls] == records
    assert all(_trace.kernels_of(path, call, arch) for call in calls for arch in (80, 90))


def test_every_operation_of_a_trace_has_a_sample():
    calls = [call for path in DATA.glob("trace-*") for call in _trace.read_trace(path)]
    assert {call.fields["op"] for call in calls} == set(_trace._SCHEMAS) - {"full"}


@pytest.mark.parametrize(
    ("source", "pattern", "sample"),
    [
        ("src/packed/header.cc", r"kVersion = (\d+);", "packed-v{}-*"),
        ("src/runtime/disk_cache.cc", r'"pagewarp-kernel (\d+) "', "cache-v{}.kernel"),
    ],
)
def test_every_version_has_a_sample(source, pattern, sample):
    (newest,) = re.findall(pattern, (ROOT / source).read_text())
    assert all(list(DATA.glob(sample.format(version + 1))) for version in range(int(newest)))
