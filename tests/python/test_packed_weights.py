"""Packing, opening and unpacking weights."""

import math
import pickle
import random
import struct
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from harness.checkpoints import FORMATS, random_layer

from pagewarp._packed import PackedWeights, pack_weights, packed_gemm

F16, BF16 = torch.float16, torch.bfloat16
DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize(
    ("format", "bits"),
    [(name, bits) for name in FORMATS for bits in (4, 8) if (name, bits) != ("awq", 8)],
)
@pytest.mark.parametrize("group_size", [32, 64, 96, 128, 256, None])
def test_unpacking_gives_the_same_weights(format, bits, group_size):
    for options in ({}, {"zeros": True, "dtype": F16}, {"zeros": True, "shards": 1}, {"shards": 3}):
        layer = random_layer(72, 328, bits=bits, group_size=group_size, **options)
        weights = layer.pack(format)
        assert (weights.kind, weights.shape) == (f"int{bits}", (72, 328))
        assert torch.equal(weights.unpack().double(), layer.exact())


@pytest.mark.parametrize("format", FORMATS)
def test_experts(format):
    layer = random_layer(3, 72, 192, group_size=64, zeros=True)
    sorted_index = layer.groups.int().expand(3, -1)
    weights = pack_weights(**layer.arguments(format), group_index=sorted_index)
    assert weights.shape == (3, 72, 192)
    assert torch.equal(weights.unpack().double(), layer.exact())
    assert torch.equal(weights.data, layer.pack(format).data)


@pytest.mark.parametrize(
    ("format", "word"), [("gptq", 0x77777777), ("gptq_v2", 0x88888888 - 2**32)]
)
def test_symmetric_zeros_and_a_sorted_index_cost_nothing(format, word):
    layer = random_layer(64, 256)
    zeros = torch.full((2, 8), word, dtype=torch.int32)
    weights = pack_weights(**layer.arguments(format), zeros=zeros, group_index=layer.groups.int())
    assert torch.equal(weights.data, layer.pack().data)


def test_strided_tensors_and_scales_of_another_type():
    layer = random_layer(64, 256, zeros=True)
    arguments = layer.arguments("gptq")
    arguments["scales"] = arguments["scales"].float()
    for name in ("weights", "scales", "zeros"):
        arguments[name] = arguments[name].T.contiguous().T
    assert torch.equal(pack_weights(**arguments, dtype=BF16).data, layer.pack().data)


def test_numpy_throughout():
    layer = random_layer(16, 64, dtype=F16, group_size=32, shards=1)
    arguments = {k: v.numpy() if torch.is_tensor(v) else v for k, v in layer.arguments().items()}
    weights = PackedWeights(np.frombuffer(pack_weights(**arguments).data.tobytes(), np.uint8))
    assert np.array_equal(weights.unpack(), layer.exact().numpy())
    assert np.array_equal(packed_gemm(np.eye(64, dtype=np.float16), weights).T, weights.unpack())


def test_weights_can_be_pickled():
    weights = random_layer(8, 128).pack()
    assert torch.equal(pickle.loads(pickle.dumps(weights)).unpack(), weights.unpack())


@pytest.mark.skipif(not find_spec("compressed_tensors"), reason="needs compressed-tensors")
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("group_size", [32, None])
@pytest.mark.parametrize("shape", [(72, 192), (3, 72, 192)])
def test_the_compressed_tensors_package(bits, symmetric, group_size, shape):
    quantization = import_module("compressed_tensors.quantization")
    compressor = import_module("compressed_tensors.compressors").PackedQuantizationCompressor
    rule = quantization.QuantizationArgs(
        num_bits=bits,
        symmetric=symmetric,
        group_size=group_size,
        strategy="group" if group_size else "channel",
    )
    scheme = quantization.QuantizationScheme(targets=["Linear"], weights=rule)
    generator = torch.Generator().manual_seed(0)
    dense = (torch.randn(shape, generator=generator) + 0.5).to(BF16)
    lowest, highest = dense.unflatten(-1, (-1, group_size or 192)).aminmax(dim=-1)
    scale, zero = quantization.utils.calculate_qparams(lowest, highest, rule)
    state = {"weight": dense, "weight_scale": scale, "weight_zero_point": zero}
    stored = compressor.compress(state, scheme)
    theirs = compressor.decompress(stored, scheme)["weight"]

    weights = pack_weights(
        stored["weight_packed"],
        stored["weight_scale"],
        stored.get("weight_zero_point"),
        format="compressed-tensors",
        bits=bits,
        group_size=group_size,
    )
    assert torch.equal(weights.unpack(), theirs.float())
    if dense.ndim == 2:
        a = torch.randn(3, 192, generator=generator).to(BF16)
        wanted = a.double() @ theirs.double().T
        torch.testing.assert_close(packed_gemm(a, weights).double(), wanted, rtol=2**-8, atol=1e-4)


def sample_layer(bits):
    """What the stored samples hold. No value depends on a random generator."""
    layer = random_layer(24, 64, bits=bits, group_size=32, dtype=F16 if bits == 4 else BF16)
    channel, column, group = torch.arange(24)[:, None], torch.arange(64), torch.arange(2)
    layer.codes = (channel * 37 + column * column * 11 + channel * column // 3) % 251 % (1 << bits)
    layer.scales = ((channel + 1) * (group + 2) / 64).to(layer.scales.dtype)
    if bits == 4:
        layer.zeros = (channel * 5 + group * 3) % 16
        layer.groups, layer.act_order = column % 2, True
    return layer


@pytest.mark.parametrize("bits", [4, 8])
def test_stored_weights_of_version_1_open(bits):
    weights = PackedWeights(np.fromfile(DATA / f"packed-v1-int{bits}.bin", np.uint8))
    assert np.array_equal(weights.unpack(), sample_layer(bits).exact().numpy())


def changed(data, offset, value):
    data = data.clone()
    data[offset : offset + 4] = torch.tensor(list(struct.pack("<i", value)))
    return data


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (0, 0, "does not start with 'PWPACKED'"),
        (8, 2, "format version 2; this release reads version 1"),
        (12, 257, "kind is 257"),
        (16, 3, "dtype is float8_e4m3fn"),
        (20, 3, "reserved bits"),
        (124, 1, "reserved bits"),
        (24, -1, "experts is -1"),
        (28, 12, "channels is 12; it must be a multiple of 8"),
        (28, 72, "their sizes need"),
        (36, 56, "sorted depth is 56"),
        (40, 48, "group is 48"),
    ],
)
def test_a_bad_header_is_refused(offset, value, message):
    with pytest.raises(ValueError, match=message):
        PackedWeights(changed(sample_layer(4).pack().data, offset, value))


@pytest.mark.parametrize(
    ("size", "message"), [(0, "header alone"), (127, "header alone"), (-1, "header says")]
)
def test_short_data_is_refused(size, message):
    with pytest.raises(ValueError, match=message):
        PackedWeights(sample_layer(8).pack().data[:size])


@pytest.mark.parametrize(
    ("value", "message"), [(64, "has 64 at 63"), (0, "has 0 at 63"), (-1, "lacks 63")]
)
def test_a_bad_order_is_refused_by_unpacking(value, message):
    data = sample_layer(4).pack().data
    with pytest.raises(ValueError, match=message):
        PackedWeights(changed(data, len(data) - 4, value)).unpack()


def test_damaged_bytes_are_refused_or_usable():
    draw = random.Random(0)
    samples = [sample_layer(4).pack().data, sample_layer(8).pack().data]
    opened = 0
    for _ in range(1500):
        data = draw.choice(samples)
        for _ in range(draw.randint(1, 2)):
            offset = draw.choice([4 * draw.randrange(14), draw.randrange(len(data) - 3)])
            data = changed(
                data, offset, draw.choice([0, 1, 2, 8, 32, 64, 128, -1, 2**31 - 1, 2**20])
            )
        try:
            weights = PackedWeights(data)
            dense = weights.unpack()
        except ValueError:
            continue
        opened += 1
        if len(weights.shape) == 2 and dense.isfinite().all():
            eye = torch.eye(weights.shape[1], dtype=getattr(torch, weights.dtype))
            assert torch.equal(packed_gemm(eye[:2], weights).float(), dense.T[:2])
    assert 100 < opened < 1400


def with_entry(tensor, index, value):
    tensor = tensor.clone()
    tensor[index] = value
    return tensor


GOOD = random_layer(64, 256, zeros=True, shards=1).arguments("gptq")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"format": "marlin"}, ValueError, "format is 'marlin'"),
        ({"format": "awq"}, ValueError, r"scales has shape \[2, 64\].*channels=512"),
        ({"format": "compressed-tensors"}, ValueError, r"scales has shape \[2, 64\].*channels=32"),
        ({"format": "awq", "bits": 8}, ValueError, "AWQ must have 4"),
        ({"bits": 3}, ValueError, "bits is 3; it must be 4 or 8"),
        ({"group_size": 48}, ValueError, "group_size is 48"),
        ({"group_size": 64, "group_index": None}, ValueError, "scales has shape.*groups=4"),
        ({"weights": GOOD["weights"].long()}, TypeError, "weights has dtype int64"),
        ({"weights": GOOD["weights"][0]}, ValueError, "weights has shape"),
        ({"weights": GOOD["weights"][:0]}, ValueError, "each axis of weights is 0"),
        ({"weights": GOOD["weights"][:, :60]}, ValueError, "channels in weights is 60"),
        ({"zeros": GOOD["zeros"][:, :4]}, ValueError, "zeros has shape.*words=8"),
        ({"scales": GOOD["scales"].float()}, TypeError, "dtype is not given"),
        ({"dtype": torch.float32}, TypeError, "dtype is float32"),
        (
            {"scales": with_entry(GOOD["scales"], (1, 5), math.nan)},
            ValueError,
            "nan at channel 5, group 1",
        ),
        (
            {"scales": with_entry(GOOD["scales"], (0, 9), 1e6), "dtype": F16},
            ValueError,
            "channel 9, group 0; it must be finite in float16",
        ),
        ({"group_index": with_entry(GOOD["group_index"], 7, 2)}, ValueError, "2 at column 7"),
        ({"group_index": GOOD["group_index"][:128]}, ValueError, "group_index has shape"),
    ],
)
def test_a_bad_checkpoint_is_refused(change, error, message):
    with pytest.raises(error, match=f"^pack_weights: .*{message}"):
        pack_weights(**GOOD | change)


def test_a_zero_point_past_a_byte_is_refused():
    layer = random_layer(2, 8, 128, bits=8, zeros=True)
    layer.zeros[1, 3, 0] = 256
    with pytest.raises(ValueError, match="256 at expert 1, channel 3, group 0"):
        layer.pack("gptq")


def test_experts_with_act_order_are_refused():
    with pytest.raises(ValueError, match="experts cannot have act-order"):
        random_layer(2, 8, 256, shards=1).pack()


A = torch.zeros(2, 256, dtype=BF16)
BIAS = torch.zeros(512, dtype=BF16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weights": A}, TypeError, "weights is of type Tensor"),
        ({"weights": random_layer(2, 64, 256).pack()}, ValueError, "weights has 2 experts"),
        ({"a": A.half()}, TypeError, "a has dtype float16"),
        ({"a": A[:, :128]}, ValueError, "a has shape.*depth=256"),
        ({"a": A.new_zeros(2, 260)[:, :256]}, ValueError, r"\ba .*16"),
        ({"out": torch.empty(2, 64, dtype=F16)}, TypeError, "out has dtype float16"),
        ({"out": A[:, :64]}, ValueError, r"out.* a\b"),
        ({"bias": A[0]}, ValueError, "bias has shape"),
        ({"bias": BIAS[:64], "workspace": BIAS}, ValueError, "workspace.*address as bias"),
        ({"a_scales": torch.ones(2)}, ValueError, "only FP8"),
        ({"workspace": torch.empty(1023, dtype=torch.uint8)}, ValueError, "workspace.*1024"),
    ],
)
def test_a_bad_product_is_refused(change, error, message):
    with pytest.raises(error, match=f"^packed_gemm: .*{message}"):
        packed_gemm(**{"a": A, "weights": pack_weights(**GOOD)} | change)
