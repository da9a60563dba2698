"""`lse_base2` changes the log-sum-exp of attention, cascades and merges, and nothing else."""

import math

import pytest
import torch
from harness import oracle

import pagewarp

LOG2_E = math.log2(math.e)
SPEC = {"query_heads": 8, "kv_heads": 2, "head_dim": 128, "dtype": torch.bfloat16}


def draw(queries, keys):
    generator = torch.Generator().manual_seed(0)
    shapes = (queries, 8, 128), (keys, 2, 128), (keys, 2, 128)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


def assert_in_base2(target, run, qkv, **options):
    out, lse = target.put(torch.zeros_like(qkv[0])), target.put(torch.zeros(qkv[0].shape[:2]))
    run(*map(target.put, qkv), out=out, lse=lse, causal=True, lse_base2=True, **options)
    exact_out, exact_lse = oracle.attend(*qkv, causal=True)
    oracle.assert_rows_close(target.get(out), exact_out, 0.005)
    oracle.assert_lse_close(target.get(lse), exact_lse * LOG2_E, 0.005)


def ranges(target, *bounds):
    return target.put(torch.tensor(bounds, dtype=torch.int32))


def workspace(target, size):
    return target.poisoned_bytes(max(size.preferred, 16))


@pytest.mark.parametrize("others", [{}, {"q_scale": 1.0}], ids=["short way", "long way"])
@pytest.mark.parametrize(("queries", "keys"), [(1, 700), (40, 30)])
def test_plan(target, queries, keys, others):
    spec = SPEC | {"max_query_tokens": queries, "device": target.device}
    memory = workspace(target, pagewarp.attention_workspace_size(**spec))
    plan = pagewarp.AttentionPlan(**spec, workspace=memory)
    plan.schedule(ranges(target, 0, queries), pagewarp.RaggedKV(ranges(target, 0, keys)))
    assert_in_base2(target, plan.run, draw(queries, keys), **others)


def test_cascade(target):
    spec = SPEC | {"max_query_tokens": 2, "device": target.device}
    memory = workspace(target, pagewarp.cascade_workspace_size(**spec))
    plan = pagewarp.CascadePlan(**spec, workspace=memory)
    bounds = (0, 50), (50, 70)
    plan.schedule([(ranges(target, 0, 2), pagewarp.RaggedKV(ranges(target, *b))) for b in bounds])
    assert_in_base2(target, plan.run, draw(2, 70))


def test_merge(target):
    q, k, v = draw(3, 40)
    parts = [oracle.attend(q, k[keys], v[keys], causal=False) for keys in (slice(9), slice(9, 40))]
    outs = [target.put(out.float().contiguous()) for out, _ in parts]
    lses = [target.put((lse * LOG2_E).float()) for _, lse in parts]
    pagewarp.merge_states(outs, lses, out=outs[0], lse=lses[0], lse_base2=True)
    exact_out, exact_lse = oracle.attend(q, k, v, causal=False)
    oracle.assert_rows_close(target.get(outs[0]), exact_out, 1e-5)
    oracle.assert_lse_close(target.get(lses[0]), exact_lse * LOG2_E, 1e-5)


def test_it_must_be_a_bool():
    with pytest.raises(TypeError, match=r"attention: lse_base2 .* a bool"):
        pagewarp.attention(*draw(1, 1), lse_base2="yes")
