"""merge_states against float64."""

import math

import numpy as np
import pytest
import torch
from harness import oracle
from harness.targets import every_kernel_set, storage_of

import pagewarp

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
BOUNDS = {F16: 6e-4, BF16: 4e-3, F32: 1e-5, E4M3: 1e-5, E5M2: 1e-5}
FILL = 7.0


def draw_states(count, shape, dtype):
    """A quarter of the rows are empty, with NaN outputs; in row (0, 0) all states are."""
    generator = torch.Generator().manual_seed(count)
    outs = torch.randn(count, *shape, generator=generator).to(dtype)
    lses = 3 * torch.randn(count, *shape[:2], generator=generator)
    empty = torch.rand(lses.shape, generator=generator) < 0.25
    empty[:, 0, 0] = True
    outs[empty], lses[empty] = math.nan, -math.inf
    return outs, lses


def assert_merged(out, lse, outs, lses):
    exact_lse = lses.double().logsumexp(0)
    terms = (lses.double() - exact_lse).exp()[..., None] * outs.double()
    exact = torch.where((lses == -math.inf)[..., None], 0.0, terms).sum(0)
    oracle.assert_rows_close(out, exact, BOUNDS[out.dtype])
    oracle.assert_lse_close(lse, exact_lse, 1e-5)


def merged(target, outs, lses, out=None, lse=None):
    out = target.put(torch.full(outs[0].shape, FILL).to(outs.dtype) if out is None else out)
    lse = target.put(torch.full(lses[0].shape, FILL) if lse is None else lse)
    placed = ([target.put(state) for state in states] for states in (outs, lses))
    results = pagewarp.merge_states(*placed, out=out, lse=lse)
    assert results[0] is out
    assert results[1] is lse
    return target.get(out), target.get(lse)


@pytest.mark.parametrize(
    ("count", "shape", "dtype", "out_dtype"),
    [
        (2, (9, 5, 128), BF16, BF16),
        (3, (2, 1100, 8), F16, F16),
        (8, (7, 3, 72), F32, BF16),
        (2, (5, 2, 520), BF16, F32),
        (4, (3, 3, 1024), F32, E4M3),
        (5, (11, 3, 40), F16, E5M2),
    ],
    ids=str,
)
@every_kernel_set
def test_counts_shapes_and_types(target, count, shape, dtype, out_dtype):
    outs, lses = draw_states(count, shape, dtype)
    assert_merged(*merged(target, outs, lses, torch.full(shape, FILL).to(out_dtype)), outs, lses)


def test_strided_tensors_and_the_gaps_between_rows(target):
    outs, lses = draw_states(2, (9, 5, 128), BF16)
    outs, lses = (t.movedim(0, 1).contiguous().movedim(1, 0) for t in (outs, lses))
    out = torch.full((5, 10, 144), FILL, dtype=BF16)[:, 1:, 8:136].transpose(0, 1)
    lse = torch.full((5, 9, 3), FILL)[:, :, 1].T
    out, lse = merged(target, outs, lses, out, lse)
    assert_merged(out, lse, outs, lses)
    for tensor in (out, lse):
        assert (storage_of(tensor.fill_(FILL)) == FILL).all()


@pytest.mark.parametrize("dim", [128, 520])
@pytest.mark.parametrize(("out_index", "lse_index"), [(0, 0), (1, 0)])
def test_in_place_gives_the_same_bits(target, dim, out_index, lse_index):
    outs, lses = draw_states(2, (9, 5, dim), BF16)
    expected_out, expected_lse = merged(target, outs, lses)
    outs, lses = ([target.put(state) for state in states] for states in (outs, lses))
    out, lse = pagewarp.merge_states(outs, lses, out=outs[out_index], lse=lses[lse_index])
    oracle.assert_same_bits(target.get(out), expected_out)
    oracle.assert_same_bits(target.get(lse), expected_lse)


@pytest.mark.parametrize("offset", [-3e4, 3e4])
def test_sums_far_outside_the_range_of_float32(target, offset):
    outs, lses = draw_states(2, (9, 5, 128), BF16)
    lses += offset
    lses[0, 1] += 500
    assert_merged(*merged(target, outs, lses), outs, lses)


def test_an_empty_state_changes_nothing(target):
    outs, lses = draw_states(2, (9, 5, 128), BF16)
    outs[0], lses[0] = math.nan, -math.inf
    out, lse = merged(target, outs, lses)
    assert torch.equal(out, outs[1].nan_to_num(0))
    assert torch.equal(lse, lses[1])


def test_a_nan_sum_stays_in_its_row(target):
    outs, lses = draw_states(2, (9, 5, 128), BF16)
    lses[0, 4, 2] = math.nan
    out, lse = merged(target, outs, lses)
    assert lse.isnan().nonzero().tolist() == [[4, 2]]
    assert out.isnan().any(-1).nonzero().tolist() == [[4, 2]]


def test_no_tokens(target):
    out, _ = merged(target, torch.zeros(2, 0, 5, 128, dtype=BF16), torch.zeros(2, 0, 5))
    assert out.shape == (0, 5, 128)


@pytest.mark.only("cpu", "gpu")
def test_prefix_and_suffix_equal_one_pass(target):
    torch.manual_seed(0)
    q = torch.randn(20, 8, 128, dtype=BF16, device=target.device)
    k, v = torch.randn(2, 4096 + 30, 2, 128, dtype=BF16, device=target.device)
    state = {"out_dtype": F32, "return_lse": True}
    prefix = pagewarp.attention(q, k[:4096], v[:4096], **state)
    suffix = pagewarp.attention(q, k[4096:], v[4096:], causal=True, **state)
    out, lse = pagewarp.merge_states(*zip(prefix, suffix, strict=True))
    exact_out, exact_lse = oracle.attend(q.cpu(), k.cpu(), v.cpu(), causal=True)
    oracle.assert_rows_close(out.cpu(), exact_out, oracle.BOUNDS[BF16])
    oracle.assert_lse_close(lse.cpu(), exact_lse, oracle.BOUNDS[BF16])


@pytest.mark.only("cpu", "gpu")
def test_offsets_beyond_32_bits(target):
    outs, lses = draw_states(2, (3, 5, 128), BF16)
    stride = (1 << 30) + 1024
    arena = torch.empty(2 * stride + 3 * 640, dtype=BF16, device=target.device)
    far = arena.as_strided((3, 3, 5, 128), (640, stride, 128, 1))
    far[:2] = outs
    _, lse = pagewarp.merge_states(list(far[:2]), list(target.put(lses)), out=far[2])
    assert_merged(far[2].contiguous().cpu(), lse.cpu(), outs, lses)


@pytest.mark.only("gpu")
def test_graph_replays_read_new_states(target):
    outs, lses = draw_states(2, (9, 5, 128), BF16)
    placed_outs, placed_lses = target.put(outs.flip(1)), target.put(lses.flip(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = pagewarp.merge_states(list(placed_outs), list(placed_lses))
    placed_outs.copy_(outs)
    placed_lses.copy_(lses)
    graph.replay()
    assert_merged(out.cpu(), lse.cpu(), outs, lses)


def test_numpy_arrays_that_are_read_only():
    outs, lses = draw_states(3, (4, 2, 64), F16)
    arrays = outs.numpy(), lses.numpy()
    for array in arrays:
        array.flags.writeable = False
    out, lse = pagewarp.merge_states(*map(list, arrays))
    assert (out.dtype, lse.dtype) == (np.float16, np.float32)
    assert_merged(torch.from_numpy(out), torch.from_numpy(lse), outs, lses)


OUT, LSE = torch.zeros(4, 4, 64, dtype=F16), torch.zeros(4, 4)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"outs": [OUT], "lses": [LSE]}, ValueError, "states is 1; it must be from 2 to 8"),
        ({"outs": [OUT] * 9, "lses": [LSE] * 9}, ValueError, "states is 9; it must be from 2"),
        ({"outs": [], "lses": []}, ValueError, "outs has length 0 and lses 0"),
        ({"lses": [LSE] * 3}, ValueError, "outs has length 2 and lses 3"),
        ({"outs": OUT}, TypeError, "outs is of type Tensor; it must be a list"),
        ({"outs": [None, OUT]}, TypeError, "outs[0] is of type NoneType; it must be a"),
        ({"outs": [OUT, None]}, TypeError, "outs[1] is None; it must be a tensor"),
        ({"outs": [OUT, OUT.float()]}, TypeError, "outs[1] has dtype float32; it must be float16"),
        ({"outs": [OUT.double()] * 2}, TypeError, "outs[0] has dtype float64"),
        ({"outs": [OUT, OUT[:3]]}, ValueError, "outs[1] has shape [3, 4, 64]"),
        ({"outs": [OUT[..., :60]] * 2}, ValueError, "its dim must be a multiple of 8"),
        ({"outs": [OUT[..., :32], OUT[..., 4:36]]}, ValueError, "aligned to 16 bytes"),
        ({"lses": [LSE, LSE.half()]}, TypeError, "lses[1] has dtype float16"),
        ({"out": OUT.int()}, TypeError, "out has dtype int32"),
        ({"out": OUT.transpose(0, 1)}, ValueError, "out starts at the same address as outs[0]"),
        ({"lse": LSE.T}, ValueError, "lse starts at the same address as lses[0]"),
        ({"lse": torch.zeros(4).expand(4, 4)}, ValueError, "must not overlap"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=r"^merge_states: ") as refusal:
        pagewarp.merge_states(**{"outs": [OUT, OUT], "lses": [LSE, LSE]} | changes)
    assert message in str(refusal.value)
