"""Norms, gates and quantisers against float64."""

import math
import random

import numpy as np
import pytest
import torch
from harness.cache_writes import add_extremes, as_bytes, divided, new_rows, poisoned
from harness.layers import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    INT8,
    LARGEST,
    assert_gaps_poisoned,
    assert_rounded,
    gapped,
    normal,
)
from harness.targets import every_kernel_set

from pagewarp._layers import gated_activation, norm, quantize

ACTIVATIONS = {
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
}
LEAST_SCALE = 2.0**-100


def exact_norm(x, weight=None, bias=None, kind="rms", eps=1e-6, weight_offset=0):
    x = x.double()
    if kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x / (x.square().mean(-1, keepdim=True) + eps).sqrt()
    x = x if weight is None else x * (weight.double() + weight_offset)
    return x if bias is None else x + bias.double()


def exact_gate(x, activation="silu"):
    gate, up = x.double().chunk(2, -1)
    return ACTIVATIONS[activation](gate) * up


def grouped(values, columns):
    """The largest finite magnitude of each run of columns."""
    sizes = values.nan_to_num(0, 0, 0).abs()
    return torch.stack([run.amax(-1) for run in sizes.split(columns, -1)], -1)


class Output:
    """`scaling` is None, "number", "given", "row", "group" or "tensor"."""

    def __init__(self, target, shape, dtype, scaling=None, gap=8, power_of_two=False):
        self.target, self.scaling, self.power_of_two = target, scaling, power_of_two
        self.columns = 128 if scaling == "group" else shape[-1]
        self.keywords = {"out": target.put(gapped(*shape, dtype=dtype, gap=gap))}
        if scaling in ("number", "given"):
            self.keywords["scale"] = (
                0.01 if scaling == "number" else target.put(torch.tensor([0.01]))
            )
        elif scaling:
            groups = math.ceil(shape[-1] / self.columns)
            by_column = gapped(groups, *shape[:-1], dtype=F32, gap=3).movedim(0, -1)
            scales = {
                "group": by_column,
                "row": by_column[..., 0],
                "tensor": poisoned(8).view(F32)[1],
            }
            self.keywords |= {
                "scales": target.put(scales[scaling]),
                "power_of_two_scales": power_of_two,
            }

    def check(self, exact):
        out = self.target.get(self.keywords["out"])
        scales = self._scales(exact, out.dtype)
        slack = 2e-6 * (exact.abs() + exact.abs().amax(-1, keepdim=True) + 1)
        assert_rounded(out, exact / scales, slack / scales)
        assert_gaps_poisoned(out)

    def _scales(self, exact, dtype):
        if "scales" not in self.keywords:
            return 0.01 if self.scaling else 1
        scales = self.target.get(self.keywords["scales"])
        assert_gaps_poisoned(scales)
        fitting = grouped(exact, self.columns) / LARGEST[dtype]
        fitting = fitting.max() if self.scaling == "tensor" else fitting
        scales = scales.double().reshape(fitting.shape)
        if self.power_of_two:
            assert (torch.frexp(scales).mantissa == 0.5).all()
            assert ((fitting < scales * 1.001) & (scales < 2.002 * fitting + 1e-7)).all()
        else:
            torch.testing.assert_close(scales, fitting, rtol=1e-5, atol=1e-5 / LARGEST[dtype])
        if self.scaling == "tensor":
            return scales
        return scales.repeat_interleave(self.columns, -1)[..., : exact.shape[-1]]


def check_norm(target, x, weight=None, bias=None, residual=None, output=None, **options):
    """In place if there is no `output`."""
    placed = [
        None if tensor is None else target.put(tensor) for tensor in (x, weight, bias, residual)
    ]
    if output is None:
        output = Output(target, x.shape, x.dtype)
        output.keywords["out"] = placed[0]
    norm(*placed[:3], residual=placed[3], **options, **output.keywords)
    if residual is not None:
        x = x.float() + residual.float()
        got = target.get(placed[3])
        assert torch.equal(got, x.to(got.dtype))
        assert_gaps_poisoned(got)
    output.check(exact_norm(x, weight, bias, **options))


@every_kernel_set
@pytest.mark.parametrize("width", [1, 111, 128, 2880, 4096, 16384, 40008])
def test_add_and_rmsnorm_in_place(target, width):
    x, residual = normal(3, width), normal(3, width, seed=1, gap=16)
    check_norm(target, x, normal(width, seed=2), residual=residual)


@pytest.mark.parametrize(("dtype", "weight_dtype"), [(F16, F16), (BF16, F32), (F32, F32)])
def test_gemma_norm_of_each_head_of_a_packed_projection(target, dtype, weight_dtype):
    x = normal(7, 9, 128, dtype=dtype)[:, 2:7]
    output = Output(target, x.shape, dtype)
    for shape in ((128,), (5, 128)):
        weight = normal(*shape, dtype=weight_dtype, seed=1)
        check_norm(target, x, weight, output=output, weight_offset=1, eps=0.1)


@pytest.mark.parametrize("width", [13, 1000, 9001])
def test_layernorm(target, width):
    x = normal(3, width, dtype=F16).add_(3)
    weight, bias = (normal(width, dtype=F32, seed=seed) for seed in (1, 2))
    check_norm(target, x, weight, bias, output=Output(target, x.shape, F16), kind="layer")


def test_layernorm_keeps_a_small_variance_beside_a_large_mean(target):
    x = 4096 + torch.tensor([-1.0, 1.0]).repeat(2, 512)
    check_norm(target, x, output=Output(target, x.shape, F32), kind="layer")


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("shape", "dtype"), [((3, 4104), BF16), ((5, 3, 21), F16)])
def test_gates(target, activation, shape, dtype):
    x = normal(*shape[:-1], 2 * shape[-1], dtype=dtype).mul_(3)
    x[0, ..., :6] = torch.tensor([-6e4, -100, -20, 0, 20, 100])
    output = Output(target, shape, dtype)
    gated_activation(target.put(x), activation, **output.keywords)
    output.check(exact_gate(x, activation))


@pytest.mark.parametrize(
    ("dtype", "scaling", "width"),
    [
        (E4M3, "given", 512),
        (E4M3, "row", 7168),
        (INT8, "group", 136),
        (E5M2, "group", 4201),
        (INT8, "row", 33000),
    ],
)
def test_quantised_norms_and_gates(target, dtype, scaling, width):
    x, weight = normal(3, 2 * width), normal(width, seed=1)
    output = Output(target, (3, width), dtype, scaling)
    check_norm(target, x[:, :width], weight, residual=normal(3, width, seed=2), output=output)
    output = Output(target, (3, width), dtype, scaling)
    gated_activation(target.put(x), **output.keywords)
    output.check(exact_gate(x))


@every_kernel_set
@pytest.mark.parametrize(
    ("dtype", "scaling", "power_of_two"),
    [(E4M3, "group", False), (E4M3, "group", True), (E5M2, "tensor", False), (INT8, "row", False)],
)
def test_quantised_bytes_are_exact_even_for_extremes(target, dtype, scaling, power_of_two):
    x = new_rows(40, 384, F16)
    add_extremes(x)
    output = Output(target, x.shape, dtype, scaling, power_of_two=power_of_two)
    quantize(target.put(x), **output.keywords)

    sizes = grouped(x.float(), output.columns)
    scales = divided(sizes.max() if scaling == "tensor" else sizes, LARGEST[dtype]).clamp(
        LEAST_SCALE
    )
    scales = scales.double().log2().ceil().exp2().float() if power_of_two else scales
    assert torch.equal(target.get(output.keywords["scales"]).reshape(scales.shape), scales)
    real = divided(
        x, scales if scaling == "tensor" else scales.repeat_interleave(output.columns, 1)
    )
    if dtype == INT8:
        exact = as_bytes(real.nan_to_num(0).round().clamp(-128, 127).to(INT8))
    else:
        exact = as_bytes(real.clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype))
        exact = exact.masked_fill(real.isnan(), 0x7F)
    assert torch.equal(as_bytes(target.get(output.keywords["out"])), exact)


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(target, seed):
    draw = random.Random(seed)
    width = draw.choice([draw.randint(1, 300), 8 * draw.randint(1, 40), 8 * draw.randint(40, 900)])
    shape = (*draw.choice([(draw.randint(1, 9),), (draw.randint(1, 3), draw.randint(1, 4))]), width)
    dtype, gaps = draw.choice([F16, BF16, F32]), [8, 8, 8, 8, 0, 3]
    operation = ("norm", "gate", "norm", "quantize")[seed % 4]
    scaling = draw.choice(["number", "given", "row", "group", "tensor" if seed % 4 == 3 else None])
    out_dtype = draw.choice([*LARGEST]) if scaling else dtype
    output = Output(target, shape, out_dtype, scaling, draw.choice(gaps), draw.random() < 0.3)
    x = normal(*shape[:-1], width * (1 + (operation == "gate")), dtype=dtype, gap=draw.choice(gaps))
    if operation == "norm":
        weight_dtype = draw.choice([dtype, F32])
        weights = [normal(width, dtype=weight_dtype, seed=i + 1) for i in range(draw.randint(0, 2))]
        residual = draw.choice([None, normal(*shape, dtype=dtype, seed=3, gap=draw.choice(gaps))])
        kind = draw.choice(["rms", "layer"])
        check_norm(target, x, *weights, residual=residual, output=output, kind=kind)
    elif operation == "gate":
        activation = draw.choice([*ACTIVATIONS])
        gated_activation(target.put(x), activation, **output.keywords)
        output.check(exact_gate(x, activation))
    else:
        quantize(target.put(x), **output.keywords)
        output.check(x.double())


@pytest.mark.parametrize("width", [128, 4096])
def test_a_row_does_not_depend_on_its_neighbours(target, width):
    def run(x):
        placed = target.put(x)
        norm(placed, target.put(normal(width, seed=1)), residual=target.put(x), out=placed)
        return target.get(placed)

    x = normal(5, width)
    x[1], x[3], x[4] = math.nan, math.inf, 0
    together = run(x)
    assert torch.equal(together[2:3], run(x[2:3]))
    assert together[1].isnan().all()
    assert (together[4] == 0).all()


@pytest.mark.parametrize(("width", "gap"), [(1000, 1), (1004, 2), (1002, 1)])
def test_a_row_does_not_depend_on_its_alignment(target, width, gap):
    def run(x):
        placed = target.put(x)
        norm(placed, target.put(normal(width, dtype=F32, seed=1)), kind="layer", out=placed)
        return target.get(placed)

    x = normal(3, width, dtype=F32, gap=gap)
    assert torch.equal(run(x[1:2].clone()), run(x)[1:2])


@pytest.mark.parametrize(("width", "dtype"), [(1020, BF16), (1022, F16), (1020, F32)])
def test_rows_that_move_in_short_runs(target, width, dtype):
    x = normal(3, 2 * width, dtype=dtype)
    residual, weight = normal(3, width, dtype=dtype, seed=1), normal(width, dtype=F32, seed=2)
    output = Output(target, (3, width), E4M3, "group")
    gated_activation(target.put(x), **output.keywords)
    output.check(exact_gate(x))
    check_norm(target, normal(3, width, dtype=dtype), weight, residual=residual, kind="layer")


def test_no_rows(target):
    x, out = target.put(normal(2, 16)[:0]), target.put(gapped(2, 8, dtype=BF16)[:0])
    norm(x, out=x)
    gated_activation(x, out=out)
    assert_gaps_poisoned(target.get(out))


@pytest.mark.only("gpu")
def test_offsets_past_32_bits(target):
    x = torch.zeros(175000, 12288, dtype=BF16, device=target.device)
    last, weight = normal(2, 12288), normal(12288, seed=1)
    x[-2:] = last.to(target.device)
    assert_rounded(gated_activation(x)[-2:].cpu(), exact_gate(last), 1e-5)
    norm(x, target.put(weight), out=x)
    assert_rounded(x[-2:].cpu(), exact_norm(last, weight), 1e-5)


@pytest.mark.only("gpu")
def test_overlapped_launches_read_what_the_previous_one_wrote(target):
    """Rows, weights and a scale each come from the launch before."""

    def chain(x, wait):
        x, residual, scale = x.clone(), torch.zeros_like(x), x.new_zeros((), dtype=F32)
        codes = x.new_zeros(2, *x.shape, dtype=INT8)
        for step in range(20):
            gated = gated_activation(torch.cat([x, torch.full_like(x, 0.01)], 1))
            wait()
            norm(x, gated[step], residual=residual, weight_offset=1, out=x)
            wait()
            quantize(x, codes[0], scales=scale)
            wait()
            norm(x, out=codes[1], scale=scale)
        return torch.cat([x, residual, *codes])

    x = normal(32, 4096).to(target.device) / 8
    expected, graph = chain(x, torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(x, lambda: None)
    for _ in range(3):
        graph.replay()
        assert torch.equal(got, expected)


def test_outputs_are_allocated_for_torch_and_numpy():
    x = normal(3, 2, 16, dtype=F32)
    for given in (x, x.numpy()):
        assert_rounded(torch.as_tensor(norm(given)), exact_norm(x), 1e-5)
        assert_rounded(torch.as_tensor(gated_activation(given)), exact_gate(x), 1e-5)


def test_a_read_only_residual_is_refused():
    x, residual = np.ones((2, 8), "float32"), np.ones((2, 8), "float32")
    residual.flags.writeable = False
    with pytest.raises(ValueError, match="norm: residual is read-only"):
        norm(x, residual=residual)


X, W, BYTES = normal(4, 256), normal(256), gapped(4, 256, dtype=E4M3)
ONE = torch.ones(1)
REFUSALS = {
    r"x has shape \[256\]; it must be \[tokens, width\]": lambda: norm(W),
    "x has dtype float64": lambda: norm(X.double()),
    "x is of type list": lambda: norm([1.0]),
    "x .* last axis must have stride 1": lambda: norm(X[:, ::2]),
    "the width of x is 0": lambda: norm(X[:, :0]),
    "the width of x is 16777217": lambda: quantize(ONE.expand(1, 2**24 + 1), BYTES),
    "the token count of x is 1073741825": lambda: quantize(W.expand(2**30 + 1, 256), BYTES),
    "its width must be even": lambda: gated_activation(X[:, :255]),
    r"weight has shape \[255\]": lambda: norm(X, W[1:]),
    "weight has dtype float16; it must be bfloat16 or float32": lambda: norm(X, W.half()),
    "bias has dtype float32": lambda: norm(X, W, W.float()),
    "a bias needs a weight": lambda: norm(X, None, W),
    r"residual has shape \[3, 256\]": lambda: norm(X, residual=X[1:]),
    "residual starts at the same address as x": lambda: norm(X, residual=X),
    "out starts at the same address as residual": lambda: norm(X.clone(), residual=X, out=X),
    "out starts at the same address as x": lambda: gated_activation(
        X, out=X[:, :128].as_strided((4, 128), (128, 1))
    ),
    "out .* must not overlap": lambda: norm(X, out=W.expand(4, 256)),
    "out has dtype float16": lambda: norm(X, out=X.half()),
    "out has dtype bfloat16": lambda: quantize(X, X.clone()),
    "eps is -1": lambda: norm(X, eps=-1),
    "eps is nan": lambda: norm(X, eps=math.nan),
    "weight_offset is 1": lambda: norm(X, weight_offset=1),
    "kind is 'batch'; it must be 'rms' or 'layer'": lambda: norm(X, kind="batch"),
    "activation is 'relu'": lambda: gated_activation(X, "relu"),
    "scale is given, but out has dtype bfloat16": lambda: norm(X, scale=2),
    "scales is given, but out has dtype bfloat16": lambda: norm(X, scales=torch.ones(4)),
    "scale is 0": lambda: quantize(X, BYTES, scale=0),
    "scale has dtype bfloat16": lambda: quantize(X, BYTES, scale=ONE.bfloat16()),
    "it must have one element": lambda: quantize(X, BYTES, scale=torch.ones(4)),
    "both given": lambda: quantize(X, BYTES, scale=2, scales=torch.ones(4)),
    r"scales has shape \[4, 3\].* or \[4, 2\]": lambda: quantize(X, BYTES, scales=torch.ones(4, 3)),
    r"scales has shape \[\]; it must be \[4\]": lambda: norm(X, out=BYTES, scales=ONE[0]),
    "scales has dtype float16": lambda: quantize(X, BYTES, scales=torch.ones(4).half()),
    "scales .* must not overlap": lambda: quantize(X, BYTES, scales=ONE.expand(4)),
    "power_of_two_scales is set": lambda: quantize(X, BYTES, power_of_two_scales=True),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSALS[message]()
