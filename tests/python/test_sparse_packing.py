"""Packing 2:4 sparse weights: what comes back, what is refused, and the stored form."""

import math
import struct

import pytest
import torch
from harness.checkpoints import FORMATS, random_layer
from harness.sparse import FP8, fp8_matrix, pack_pruned, pruned_layer, with_bitmask

from pagewarp._packed import PackedWeights
from pagewarp._sparse import pack_sparse_fp8

ONE = torch.ones(1)
HEADER = 128


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("group_size", "zeros"), [(32, True), (192, False), (None, True)])
def test_4_bit_weights_unpack_as_they_were(format, group_size, zeros):
    layer = pruned_layer(72, 392, group_size=group_size, zeros=zeros)
    weights = PackedWeights(pack_pruned(layer, format).data.clone())
    assert (weights.kind, weights.dtype, weights.shape) == ("sparse_int4", "bfloat16", (72, 392))
    assert torch.equal(weights.unpack().double(), layer.exact())


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (72,), (72, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_fp8_weights_unpack_as_they_were(shape, dtype):
    dense, kept = fp8_matrix(72, 144)
    scales = (0.5 + torch.arange(math.prod(shape)) / 7).view(shape).to(dtype)
    values, bitmask = with_bitmask(dense, kept)
    for weights in (
        pack_sparse_fp8(dense, scales),
        pack_sparse_fp8(dense.T.contiguous().T, scales),
        pack_sparse_fp8(values, scales, bitmask.T.contiguous().T),
    ):
        assert (weights.kind, weights.shape) == ("sparse_fp8", (72, 144))
        assert torch.equal(weights.unpack(), dense.float() * scales.float().view(-1, 1))


def test_runs_with_fewer_than_two_non_zeros():
    masks = torch.tensor([mask for mask in range(16) if mask.bit_count() <= 2] + [0])
    kept = (masks[:, None] >> torch.arange(4) & 1).flatten().expand(8, -1)
    dense = (kept * -torch.arange(1.0, 49)).to(FP8)  # The zeros are negative too.
    assert torch.equal(pack_sparse_fp8(dense, ONE).unpack(), dense.float())


def test_a_third_non_zero_is_refused_with_its_place():
    dense, _ = fp8_matrix(72, 144)
    dense[70, 132:136] = torch.tensor([1.0, 0, 2**-9, -1]).to(FP8)
    with pytest.raises(ValueError, match="3 non-zeros at channel 70, columns 132 to 135"):
        pack_sparse_fp8(dense, ONE)
    layer = pruned_layer(72, 144)
    layer.codes[65, 140:] = 0
    with pytest.raises(ValueError, match="4 non-zeros at channel 65, columns 140 to 143"):
        pack_pruned(layer)


@pytest.mark.parametrize(("byte", "count"), [(0x03, 0), (0x43, 1), (0x73, 3)])
def test_a_bitmask_must_keep_exactly_two(byte, count):
    values, bitmask = with_bitmask(*fp8_matrix(8, 32))
    bitmask[5, 2] = byte
    with pytest.raises(ValueError, match=f"bitmask keeps {count} at channel 5, columns 20 to 23"):
        pack_sparse_fp8(values, ONE, bitmask)


def zeros(*shape, dtype=FP8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"weights": zeros(8, 32, dtype=torch.int8)}, TypeError, "weights has dtype int8"),
        ({"weights": zeros(2, 8, 32)}, ValueError, "weights has shape"),
        ({"weights": zeros(0, 32)}, ValueError, "each axis of weights is 0"),
        ({"weights": zeros(1, 1).expand(8, 1 << 33)}, ValueError, "each axis of weights"),
        ({"weights": zeros(12, 32)}, ValueError, "channels is 12; it must be a multiple of 8"),
        ({"weights": zeros(8, 24)}, ValueError, "depth is 24; for FP8 it must be a multiple of 16"),
        (
            {"weights": torch.diag(torch.tensor([1.0] * 15 + [math.nan])).to(FP8)},
            ValueError,
            "NaN at channel 15, columns 12 to 15",
        ),
        ({"scales": None}, TypeError, "scales"),
        ({"scales": torch.ones(4)}, ValueError, r"scales has shape \[4\]"),
        ({"scales": torch.ones(8, 2)}, ValueError, r"scales has shape \[8, 2\]"),
        ({"scales": torch.ones(8, dtype=torch.int32)}, TypeError, "scales has dtype int32"),
        ({"scales": 1 / torch.arange(-3.0, 5)}, ValueError, "scales is inf at channel 3"),
        ({"bitmask": zeros(8, 4, dtype=torch.uint8)}, ValueError, r"bitmask has shape \[8, 4\]"),
        ({"bitmask": zeros(8, 8, dtype=torch.int8)}, TypeError, "bitmask has dtype int8"),
    ],
)
def test_bad_fp8_tensors_are_refused(changes, error, message):
    with pytest.raises(error, match=f"^pack_sparse_fp8: .*{message}"):
        pack_sparse_fp8(**{"weights": zeros(8, 32), "scales": ONE} | changes)


def test_experts_are_refused():
    with pytest.raises(ValueError, match=r"^pack_sparse_int4: the weights have experts"):
        pack_pruned(random_layer(2, 8, 128))


@pytest.mark.parametrize(
    ("offset", "value", "message"),
    [
        (16, 1, "must have dtype float8_e4m3fn"),
        (20, 1, "no groups or zero points"),
        (24, 1, "have experts"),
        (36, 32, "have act-order"),
        (40, 32, "no groups or zero points"),
    ],
)
def test_a_header_that_no_packer_writes_is_refused(offset, value, message):
    data = pack_sparse_fp8(zeros(8, 32), ONE).data
    data[offset] = value
    with pytest.raises(ValueError, match=message):
        PackedWeights(data)


# Stored weights depend on these places. Channel 25 keeps columns 85 and 87: survivors 42 and 43.


def test_the_stored_form_of_fp8():
    dense = torch.zeros(32, 128)
    dense[25, 85], dense[25, 87] = 1, -2
    wanted = bytearray(4096) + b"\x44" * 1024 + struct.pack("32f", *[0.5] * 32)
    wanted[2458:2460] = b"\x38\xc0"
    wanted[4096 + 37 * 8 + 6] = 0xD4
    assert bytes(pack_sparse_fp8(dense.to(FP8), ONE / 2).data[HEADER:].tolist()) == wanted


def test_the_stored_form_of_4_bits():
    layer = random_layer(64, 128)
    layer.codes.fill_(8)
    layer.scales.fill_(1)
    layer.codes[25, 85], layer.codes[25, 87] = 3, 15
    wanted = bytearray(b"\x88" * 2048 + b"\x44" * 1024 + b"\x80\x3f" * 64)
    wanted[37 * 16 + 9], wanted[37 * 16 + 11] = 0x38, 0xF8
    wanted[2048 + 37 * 8 + 6] = 0xD4
    assert bytes(pack_pruned(layer).data[HEADER:].tolist()) == wanted
