"""PyTorch's peers: on the CPU for their values, and on fake CUDA tensors for their layouts."""

import importlib.util
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness.small_cases import small
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from pagewarp.bench import _runner
from pagewarp.bench._attention import AttentionWorkload
from pagewarp.bench._cases import CASES
from pagewarp.bench._checks import WrongResultError, exact_attention
from pagewarp.bench._jobs import job_of
from pagewarp.bench._sweep.measure import one_round, workload
from pagewarp.bench._torch_peers import peers_of

BUILT_IN = {case.name: case for case in CASES}
BUILT_IN["filter-p"] = replace(BUILT_IN["sample-p0.9-b64"], filters=True, vocabulary=5001)
BUILT_IN["filter-k"] = replace(BUILT_IN["filter-p"], top_k=50)
BUILT_IN["mla-verify"] = replace(BUILT_IN["mla-h16"], queries=3, keys=131)
BUILT_IN["mla-fp8"] = replace(BUILT_IN["mla-h16"], fp8=True)

PEERS = {
    "prefill-paged-4x4k": {"torch-float32": "easier"},
    "prefill-ragged-8k": {"torch-float32": "same"},
    "mixed-long": {"torch-varlen": "easier"},
    "prefill-window": {"torch-varlen": "easier"},
    "fp8-paged-4x4k": {"torch-bf16": "wider"},
    "fp8kv-decode-64x4k": {"torch-bf16": "wider"},
    "mla-h16": {"torch-contiguous": "easier"},
    "mla-verify": {"torch-contiguous": "easier"},
    "mla-fp8": {"torch-bf16": "wider"},
    "sparse-mla-prefill": {"torch-eager": "same"},
    "indexer-256x8192-n2": {"torch-bf16": "wider"},
    "indexer-fp4-64x65536-n1": {"torch-bf16": "wider"},
    "select-64x65536": {"torch-bf16": "wider"},
    "topk8-256x4096": {"torch-topk": "same"},
    "sample-k50-p0.9-b64": {"torch-topk": "same"},
    "sample-p0.9-b64": {"torch-sort": "same"},
    "filter-k": {"torch-topk": "same"},
    "filter-p": {"torch-sort": "same"},
    **{
        f"{name}-8192": {"torch-eager": "same"}
        for name in (
            *("rmsnorm", "add-rmsnorm", "add-rmsnorm-fp8", "silu-mul", "silu-mul-fp8"),
            *("quantize-fp8", "rope", "rope-append"),
        )
    },
    "fp8-1x28672x4096": {"torch-row-scales": "same", "torch-one-scale": "easier"},
    "fp8-128x28672x4096": {"torch-row-scales": "same", "torch-one-scale": "easier"},
    "fp8block-16x4096x14336": {"torch-block-scales": "same", "torch-one-scale": "easier"},
    "int8-128x28672x4096": {"torch-no-scales": "easier"},
    "w4a16-16x28672x4096": {"torch-int4": "same", "torch-bf16": "wider"},
    "sparse-fp8-16x28672x4096": {"torch-dense-fp8": "wider"},
    "sparse-w4-16x28672x4096": {"torch-bf16": "wider"},
    "moe-bf16-256": {"torch-grouped": "same"},
    "moe-w4a16-256": {"torch-bf16": "wider"},
}


def scaled_mm(a, b, a_scales, b_scales, out_dtype):
    def scaled(values, scales):
        for axis in range(scales.ndim):
            scales = scales.repeat_interleave(
                len(values.movedim(axis, 0)) // scales.shape[axis], axis
            )
        return values.float() * scales

    if b_scales.ndim and len(b_scales) > 1:  # cuBLAS reads both sets of blocks' scales by column.
        assert a_scales.T.is_contiguous() and b_scales.T.is_contiguous()
    return (scaled(a, a_scales) @ scaled(b, b_scales)).to(out_dtype)


def int4_mm(a, pairs, group, steps_and_zeros):
    codes = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).T.float()
    steps, zeros = steps_and_zeros.repeat_interleave(group, 0).unbind(2)
    return (a.float() @ ((codes - 8) * steps + zeros)).to(a.dtype)


def varlen(q, k, v, q_starts, k_starts, max_q, max_k, *, is_causal, window_size_left, **_):
    assert (max_q, max_k) == (q_starts.diff().max(), k_starts.diff().max())
    outs = []
    parts = (t.split(s.diff().tolist()) for t, s in ((q, q_starts), (k, k_starts), (v, k_starts)))
    for own_q, own_k, own_v in zip(*parts, strict=True):
        last = len(own_k) - len(own_q)
        visible = torch.ones(len(own_q), len(own_k), dtype=torch.bool)
        visible = visible.tril(last) if is_causal else visible
        visible = visible if window_size_left is None else visible.triu(last - window_size_left)
        outs.append(exact_attention(own_q, own_k, own_v, visible))
    return (torch.cat(outs).to(q.dtype),)


@pytest.fixture
def stand_ins(monkeypatch):
    """For the kernels that PyTorch has only for CUDA."""
    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", lambda pairs, _: pairs)
    monkeypatch.setattr(torch, "_weight_int4pack_mm", int4_mm)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", varlen)


def check_peer(candidate):
    assert candidate.check(lambda: candidate.call(0)) < 0.04
    with pytest.raises(WrongResultError):
        candidate.check(lambda: None)


@pytest.mark.parametrize("name", PEERS)
def test_peers_compute_the_case_and_their_checks_can_fail(name, stand_ins):
    work = workload(small(BUILT_IN[name]), "cpu")
    peers = peers_of(work)
    assert {peer: job_of(BUILT_IN[name], peer) for peer in peers} == PEERS[name]
    for set_up in peers.values():
        check_peer(set_up())


@pytest.mark.only("gpu")
@pytest.mark.kernel_sets("hopper")
@pytest.mark.parametrize("name", PEERS)
def test_peers_are_right_in_a_graph(name, target):
    work = workload(small(BUILT_IN[name]), "cuda")
    for set_up in peers_of(work).values():
        assert one_round(set_up(), work.copies, "cuda")[1] < 0.04


# These build inputs of their own, and then make the same calls as another peer.
OWN_INPUTS = {"fp8block-16x4096x14336": "torch-one-scale", "moe-w4a16-256": "torch-bf16"}
OWN_INPUTS["sparse-fp8-16x28672x4096"] = "torch-dense-fp8"


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        (name, peer)
        for name, peers in PEERS.items()
        for peer in peers
        if peer != OWN_INPUTS.get(name) and not name.startswith(("fp8-p", "fp8kv"))
        if peer != "torch-float32"
    ],
)
def test_peers_pass_pytorchs_checks_for_cuda_and_never_read_a_value(name, peer):
    """Reading one would end the capture of a graph, and fake tensors refuse it."""
    work = workload(small(BUILT_IN[name]), "cpu")
    if isinstance(work, AttentionWorkload):  # Indexing needs a CUDA runtime, even when fake.
        work.tokens_of = lambda cache, b: cache.new_empty(
            work.case.requests[b][1], *cache.shape[2:]
        )

    def fake(real):
        return torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cuda")

    with FakeTensorMode():
        vars(work).update(tree_map_only(torch.Tensor, fake, vars(work)))
        peers_of(work)[peer]().call(0)


def test_filter_check_sees_a_token_too_many_or_too_few():
    work = workload(small(BUILT_IN["filter-k"]), "cpu")
    right = work.candidate().call(0)
    assert work.error_of(right) < 1e-5
    order, kept = work.inputs[0][0].argsort(descending=True), int((right[0] > 0).sum())
    for token, value in ((order[kept], 1e-9), (order[kept - 1], 0)):
        wrong = right.clone()
        wrong[0, token] = value
        with pytest.raises(WrongResultError, match="other tokens"):
            work.error_of(wrong)


@pytest.mark.parametrize("with_peers", [False, True])
def test_built_in_case_records_a_failing_peer_and_goes_on(with_peers, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(torch, "_convert_weight_to_int4pack", refuse)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "card")
    monkeypatch.setattr(_runner, "workload_of", lambda case, _: workload(small(case), "cpu"))
    monkeypatch.setattr(_runner, "_on_gpu", lambda _, set_up: set_up() and 1.0)
    rows = _runner.run_case(BUILT_IN["w4a16-16x28672x4096"], with_peers=with_peers)
    peers = {"torch-bf16": None, "torch-int4": "RuntimeError: no such kernel"} if with_peers else {}
    assert {row.impl: row.failure for row in rows} == {"pagewarp": None} | peers


@pytest.fixture(scope="module")
def chart():
    spec = importlib.util.spec_from_file_location(
        "chart", Path(__file__).parents[2] / "tools/chart.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_chart_prefers_the_same_job_and_shows_a_loss(chart, tmp_path, capsys):
    assert {name for rows in chart.ROWS.values() for name in rows} <= {c.name for c in CASES}
    times = {
        "fp8-16x4096x14336": {"pagewarp": 20, "torch-row-scales": 30, "torch-one-scale": 25},
        "decode-64x4k": {"pagewarp": 100, "torch-flash": 120, "torch-cudnn": 80},
        "mla-h128": {"pagewarp": 100, "torch-contiguous": None},
    }
    rows = [
        {"case": case, "impl": impl, "us": us, "device": "a card"}
        for case, impls in times.items()
        for impl, us in impls.items()
    ]
    (tmp_path / "times.json").write_text(json.dumps(rows))
    chart.main([str(tmp_path / "times.json"), str(tmp_path / "chart.svg")])
    text = (tmp_path / "chart.svg").read_text()
    for shown in ("1.50", "torch-row-scales", "0.80", "torch-cudnn", "An easier job", "a card"):
        assert shown in text
    assert "MLA" not in text and "mla-h128 is left out" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", "[]", "[1]", '{"format": "pagewarp-sweep"}'])
def test_chart_refuses_other_files(chart, tmp_path, text):
    (tmp_path / "times.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        chart.main([str(tmp_path / "times.json"), str(tmp_path / "chart.svg")])
    assert not (tmp_path / "chart.svg").exists()
