"""Mutated packed weights and checkpoints are read right or refused clearly."""

import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from harness.capped import assert_clear, capped, fuzz
from harness.checkpoints import FORMATS, random_layer
from harness.mutations import INTEGERS
from harness.sparse import FP8, fp8_matrix, pruned_layer, with_bitmask

import pagewarp

SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("data/packed-*.bin"))]
FIELDS = (0, 1, 2, 3, 4, 8, 16, 24, 32, 64, 72, 128, 4096, 2**20, 2**20 + 8, 2**31 - 1, -1, -8)
SPECIAL = (float("nan"), float("inf"), -1.0, 0.0, 1e-7, 6e4, 1e30)


def bytes_needed(data):
    """By docs/packed-weights.md and docs/sparse-weights.md."""
    kind, _, flags, experts, channels, depth, order, group = struct.unpack_from("<8i", data, 12)
    terms = 128 // group * (128 + 64 * flags) if group > 0 else 0
    record = {1: 4096, 2: 8192, 3: 5120, 4: 3072}.get(kind, 0) + terms
    records = max(experts, 1) * -(-channels // 64) * -(-(order or depth) // 128)
    return 128 + records * record + 4 * (channels if kind == 3 else order)


def damaged(draw):
    data = bytearray(draw.choice(SAMPLES))
    for _ in range(draw.choice((1, 1, 2, 4))):
        header, tail = 4 * draw.randrange(2, 14), len(data) - 4 * draw.randint(1, 64)
        at = draw.choice((header, header, tail, draw.randrange(len(data) - 3)))
        struct.pack_into("<i", data, at, draw.choice((*FIELDS, draw.getrandbits(31))))
    if draw.random() < 0.7 and 128 <= (size := bytes_needed(data)) < 1 << 19:
        data = (data + draw.randbytes(size))[:size]  # Else the length refuses nearly every change.
        struct.pack_into("<q", data, 48, size)
    return np.frombuffer(data[: draw.choice((None,) * 30 + (0, 127, -1))], np.uint8)


def test_packed_weights(request):
    def attempt(draw):
        data = damaged(draw)
        try:
            weights = pagewarp.PackedWeights(data)
        except ValueError as error:
            assert_clear(str(error), "PackedWeights: ")
            return "refused"
        assert len(data) == bytes_needed(data)
        depth = weights.shape[-1]
        columns = [0, draw.randrange(depth), depth - 1]
        picks = torch.nn.functional.one_hot(torch.tensor(columns), depth).float()
        try:
            out = pagewarp.packed_gemm(picks.to(getattr(torch, weights.dtype)), weights)
            dense = torch.from_numpy(weights.unpack())
        except ValueError as error:
            assert_clear(str(error))
            assert "order of columns" in str(error) or len(weights.shape) == 3, error
            return "refused"
        sound = dense.isfinite().all(1)
        assert torch.equal(out[:, sound], dense[sound][:, columns].T.to(out.dtype))
        return "read"

    fuzz(request, attempt, 1500)


def with_element(draw, tensor):
    bits = tensor.dtype in (FP8, torch.uint8)
    flat = (tensor.view(torch.uint8) if bits else tensor).flatten().clone()
    values = SPECIAL if flat.is_floating_point() else (0, 1, 2, 0x7F, 0x80, 0xFF)
    values += (-1, 2**31 - 1, -(2**31)) if flat.dtype == torch.int32 else ()
    flat[draw.randrange(len(flat))] = torch.tensor(draw.choice(values)).to(flat.dtype)
    return flat.view(tensor.dtype).view(tensor.shape)


def with_other_size(draw, tensor):
    """Sizes that are far too large cost nothing with a stride of 0."""
    shape = list(tensor.shape)
    shape[draw.randrange(len(shape))] = draw.choice((0, 1, 7, 8, 2**20 + 8, 2**31, 2**32 + 8))
    return tensor.flatten()[0].expand(shape)


CHANGES = (
    *(with_element,) * 6,
    *(with_other_size,) * 2,
    lambda draw, tensor: tensor.transpose(0, -1).contiguous().transpose(0, -1),
    lambda draw, tensor: torch.stack([tensor, tensor], -1)[..., 1],
    lambda draw, tensor: tensor[:1].expand(tensor.shape),
    lambda draw, tensor: tensor.transpose(0, -1),
    lambda draw, tensor: draw.choice((tensor[0], tensor[None], tensor[(None,) * 6])),
    lambda draw, tensor: tensor.to(draw.choice((torch.float32, torch.int64, torch.bool))),
    lambda draw, tensor: tensor.to("meta"),
    lambda draw, tensor: draw.choice((None, 3, "weights", [1], {}, 10**30)),
)
OPTIONS = {
    "format": (*FORMATS, "", "GPTQ", "gptq\0", None, 1),
    "bits": (*INTEGERS, 4, 4.0, None),
    "group_size": (*INTEGERS, 96, None, float("nan"), "128"),
    "dtype": (torch.float16, torch.bfloat16, torch.float32, "float16", "half", 3),
}


def mutated(draw, arguments):
    for name in draw.sample(list(arguments), draw.choice((1, 1, 2))):
        if name in OPTIONS:
            arguments[name] = draw.choice(OPTIONS[name])
        else:
            arguments[name] = draw.choice(CHANGES)(draw, arguments[name])
    return arguments


def dequantised(weights, scales, zeros=None, group_index=None, *, format, bits=4, **options):
    def codes(words):
        fields = (words.long()[..., None] >> torch.arange(0, 32, bits)) % (1 << bits)
        return (fields[..., [0, 4, 1, 5, 2, 6, 3, 7]] if format == "awq" else fields).flatten(-2)

    if format == "compressed-tensors":
        weights, scales, zeros = weights.mT, scales.mT, None if zeros is None else zeros.mT
    values = codes(weights) if format == "awq" else codes(weights.mT).mT
    depth, dtype = values.shape[-2], options["dtype"] or scales.dtype
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    size = options["group_size"] if (options["group_size"] or 0) > 0 else depth
    groups = torch.arange(depth) // size if group_index is None else group_index.flatten()[:depth]
    points = 1 << (bits - 1) if zeros is None else codes(zeros)[..., groups, :] + (format == "gptq")
    return ((values - points) * scales.to(dtype).double()[..., groups, :]).to(dtype).float().mT


def densified(weights, scales, bitmask=None):
    dense = weights.float()
    if bitmask is not None:
        kept = ((bitmask[..., None] >> torch.arange(8)) & 1).flatten(1).bool()
        dense = torch.zeros(kept.shape).masked_scatter(kept, dense.contiguous())
    return dense * scales.float().reshape(-1, 1)


def layer_options(draw):
    return {"group_size": draw.choice((32, 96, None)), "zeros": draw.random() < 0.7}


def dense_layer(draw):
    format, experts = draw.choice(FORMATS), draw.choice(((), (), (2,)))
    bits = 4 if format == "awq" else draw.choice((4, 8))
    shards = 0 if experts else draw.randrange(3)
    layer = random_layer(*experts, 16, 136, bits=bits, shards=shards, **layer_options(draw))
    return layer.arguments(format) | {"dtype": None}


def sparse_int4_layer(draw):
    arguments = pruned_layer(16, 136, **layer_options(draw)).arguments(draw.choice(FORMATS))
    del arguments["bits"]
    return arguments | {"dtype": None}


def sparse_fp8_layer(draw):
    dense, kept = fp8_matrix(16, 144)
    tensors = with_bitmask(dense, kept) if draw.random() < 0.5 else (dense,)
    scales = torch.arange(1.0, 17).view(draw.choice(((16,), (16, 1))))
    return dict(zip(("weights", "bitmask"), tensors, strict=False)) | {"scales": scales}


@pytest.mark.parametrize(
    ("pack", "make", "oracle"),
    [
        (pagewarp.pack_weights, dense_layer, dequantised),
        (pagewarp.pack_sparse_int4, sparse_int4_layer, dequantised),
        (pagewarp.pack_sparse_fp8, sparse_fp8_layer, densified),
    ],
    ids=("dense", "sparse_int4", "sparse_fp8"),
)
def test_checkpoints(request, pack, make, oracle):
    def attempt(draw):
        arguments = mutated(draw, make(draw))
        try:
            weights = pack(**arguments)
        except (ValueError, TypeError) as error:
            assert_clear(str(error), f"{pack.__name__}: ")
            names = (*arguments, "scales", "zeros", "depth", "channels")
            assert any(name in str(error).partition(": ")[2] for name in names), error
            return "refused"
        assert torch.equal(weights.unpack(), oracle(**arguments))
        return "read"

    fuzz(request, attempt, 500)


def repeated(value, dtype, *shape):
    return torch.tensor(value).to(dtype).expand(shape)


def pack_repeated(experts, channels, depth):
    """Zero points that are all the usual one are read to the end before anything is allocated."""
    words = repeated(-0x77777778, torch.int32, 1)
    pagewarp.pack_weights(
        words.expand(experts, depth // 8, channels),
        repeated(1, torch.float16, experts, depth // 32, channels),
        words.expand(experts, depth // 32, channels // 8),
        repeated(0, torch.int32, experts, depth),
        format="gptq_v2",
        group_size=32,
    )


@pytest.mark.parametrize(
    "pack",
    [
        lambda: pack_repeated(4096, 2**20, 2**20),
        lambda: pack_repeated(1, 2**16 + 8, 2**20),
        lambda: pagewarp.pack_sparse_fp8(repeated(0, FP8, 2**20, 2**20), torch.ones(1)),
    ],
    ids=("far_over", "just_over", "sparse"),
)
def test_too_many_weights_are_refused_before_any_is_read(pack):
    def attempt(_):
        with pytest.raises(ValueError, match=f"number of weights is .*{2**36}"):
            pack()

    capped(attempt)


def test_a_header_at_the_limit_of_weights_opens():
    def opened(channels):
        header = bytearray(SAMPLES[0][:128])
        struct.pack_into("<8i", header, 12, 1, 1, 0, 0, channels, 2**20, 0, 128)
        struct.pack_into("<q", header, 48, size := bytes_needed(header))
        first = np.frombuffer(header, np.uint8)  # Only the header is read.
        return pagewarp.PackedWeights(np.lib.stride_tricks.as_strided(first, (size,)))

    assert opened(2**16).shape == (2**16, 2**20)
    with pytest.raises(ValueError, match="number of weights is"):
        opened(2**16 + 8)


def test_too_many_experts_are_refused_by_the_name_of_their_tensor():
    with pytest.raises(ValueError, match="the number of experts in weights is 4097"):
        pack_repeated(4097, 8, 32)
