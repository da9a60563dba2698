"""The adapters of norms, activations and RoPE, called as FlashInfer's are."""

import importlib

import pytest
import torch
from harness.layers import BF16, E4M3, E5M2, F32, assert_rounded, gapped, normal
from harness.rope import SLACK, exact_angles, rotated, table_of
from torch.nn import functional

norm, activation, rope = (
    importlib.import_module(f"pagewarp.flashinfer.{name}")
    for name in ("norm", "activation", "rope")
)
X, RESIDUAL, WEIGHT = normal(5, 96), normal(5, 96, seed=1), normal(96, seed=2)
Q, K, POSITIONS = normal(5, 4, 64), normal(5, 2, 64, seed=1), torch.tensor([7, 8, 9000, 9001, 9002])


def rms(x, offset=0):
    return functional.rms_norm(x.double(), (96,), WEIGHT.double() + offset, 0.1)


@pytest.mark.parametrize(("prefix", "offset"), [("", 0), ("gemma_", 1)])
def test_rmsnorm(prefix, offset):
    plain, fused = (getattr(norm, prefix + name) for name in ("rmsnorm", "fused_add_rmsnorm"))
    assert_rounded(plain(X, WEIGHT, 0.1), rms(X, offset), SLACK)
    out = gapped(5, 96, dtype=BF16)
    assert plain(input=X, weight=WEIGHT, eps=0.1, out=out, enable_pdl=True) is out
    x, residual = X.clone(), RESIDUAL.clone()
    assert fused(x, residual, WEIGHT, 0.1) is None
    assert torch.equal(residual, X + RESIDUAL)
    assert_rounded(x, rms(X.double() + RESIDUAL, offset), SLACK)


@pytest.mark.parametrize("scale", [0.25, torch.tensor([0.25], dtype=BF16)])
def test_quantised_rmsnorm_divides(scale):
    out, x, residual = gapped(5, 96, dtype=E4M3), X.clone(), RESIDUAL.clone()
    norm.rmsnorm_quant(out, x, WEIGHT, scale, 0.1)
    assert_rounded(out, 4 * rms(X), SLACK)
    norm.fused_add_rmsnorm_quant(out, x, residual, WEIGHT, scale, 0.1)
    assert_rounded(out, 4 * rms(X.double() + RESIDUAL), SLACK)
    assert torch.equal(x, X)
    assert torch.equal(residual, X + RESIDUAL)


def test_layernorm():
    gain, bias = (normal(96, dtype=F32, seed=seed) for seed in (3, 4))
    exact = functional.layer_norm(X.double(), (96,), gain.double(), bias.double(), 0.1)
    assert_rounded(norm.layernorm(X, gemma=gain, beta=bias, eps=0.1), exact, SLACK)


@pytest.mark.parametrize("rows", [(), (5,), (2, 3), (2, 3, 4)])
def test_gates_of_any_rank(rows):
    x = normal(*rows, 48, dtype=F32)
    gate, up = x.double().chunk(2, -1)
    assert_rounded(activation.silu_and_mul(x), functional.silu(gate) * up, SLACK)
    assert_rounded(activation.gelu_and_mul(x), functional.gelu(gate) * up, SLACK)
    out = torch.empty(*rows, 24)
    assert activation.gelu_tanh_and_mul(x, out) is out
    assert_rounded(out, functional.gelu(gate, approximate="tanh") * up, SLACK)
    with pytest.raises(ValueError, match="out has shape"):
        activation.silu_and_mul(x, out[..., 1:])


@pytest.mark.parametrize("listed", [False, True])
@pytest.mark.parametrize(
    ("name", "tail", "frequencies"),
    [
        ("apply_rope", (), ()),
        ("apply_rope", (32, True, 2, 1e6), ((1e6, 2),)),
        ("apply_llama31_rope", (), ((5e5, 8), (1, 4, 8192))),
        ("apply_llama31_rope", (32, True, 4, 1e5, 2, 9, 512), ((1e5, 4), (2, 9, 512))),
    ],
)
def test_rope(name, tail, frequencies, listed):
    name += "_pos_ids" if listed else ""
    where = (POSITIONS,) if listed else (torch.tensor([0, 2, 5]), torch.tensor([7, 9000]))
    angles = exact_angles(POSITIONS, 32 if tail else 64, *frequencies)
    twins = Q.clone(), K.clone()
    assert getattr(rope, name + "_inplace")(*twins, *where, *tail) is None
    for x, out, twin in zip((Q, K), getattr(rope, name)(Q, K, *where, *tail), twins, strict=True):
        assert_rounded(out, rotated(x, angles, bool(tail)), SLACK)
        assert torch.equal(out, twin)


@pytest.mark.parametrize("is_neox", [False, True])
def test_rope_with_a_table_on_slices_of_one_projection(is_neox):
    packed, table = torch.cat([Q, K, K], 1).flatten(1), table_of(9003, 32)
    arguments = (POSITIONS, packed[:, :256], packed[:, 256:384], 64, table, is_neox)
    outs = rope.apply_rope_with_cos_sin_cache(*arguments)
    for x, out in zip((Q, K), outs, strict=True):
        assert_rounded(out, rotated(x, table[POSITIONS], not is_neox).flatten(1), SLACK)
    rope.apply_rope_with_cos_sin_cache_inplace(*arguments)
    assert torch.equal(packed, torch.cat([*outs, K.flatten(1)], 1))
    with pytest.raises(ValueError, match="head_size is 60"):
        rope.apply_rope_with_cos_sin_cache(*arguments[:3], 60, table)


def test_rope_quantize_multiplies_and_takes_keys_without_heads():
    table, q_nope, whole = (
        table_of(9003, 64),
        normal(5, 4, 96, seed=2),
        gapped(5, 4, 160, dtype=E5M2),
    )
    outs = rope.mla_rope_quantize_fp8(
        Q,
        K[:, 0],
        q_nope,
        X,
        table,
        POSITIONS,
        quant_scale_q=2.0,
        quant_scale_kv=0.25,
        q_rope_out=whole[..., 96:],
        q_nope_out=whole[..., :96],
    )
    assert {out.dtype for out in outs} == {E5M2}
    assert_rounded(whole, 2 * torch.cat([q_nope, rotated(Q, table[POSITIONS])], 2), SLACK)
    assert_rounded(outs[1], rotated(K, table[POSITIONS])[:, 0] / 4, SLACK)
    assert_rounded(outs[3], X.double() / 4, SLACK)
    outs = rope.rope_quantize_fp8(Q, K, None, None, table, POSITIONS)
    assert [(out.dtype, out.shape[2]) for out in outs] == [(E4M3, 64)] * 2 + [(E4M3, 0)] * 2
