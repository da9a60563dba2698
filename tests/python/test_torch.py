"""`pagewarp.torch` where a compiler could go wrong: plans, random numbers and errors."""

import gc
import inspect
import weakref

import numpy as np
import pytest
import torch
from harness.torch_calls import Maker, assert_same_bits, new_plan

import pagewarp
import pagewarp.torch as pw
from pagewarp import _options

pytestmark = [pytest.mark.only("cpu", "gpu"), pytest.mark.kernel_sets("hopper")]


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, backend=backend, fullgraph=True)


def test_names_and_signatures_are_those_of_pagewarp():
    assert pw.__all__ == pagewarp.__all__
    plans = ("AttentionPlan", "CascadePlan", "MlaPlan")
    pairs = [(getattr(pw, name), getattr(pagewarp, name)) for name in pw.__all__]
    for plan in plans:
        for method in ("schedule", "run"):
            pairs.append([getattr(getattr(each, plan), method) for each in (pw, pagewarp)])
    for ours, theirs in pairs:
        assert ours is theirs or inspect.signature(ours) == inspect.signature(theirs)


def plain_attention(device, batch, qkv):
    plan = new_plan(device, pagewarp.AttentionPlan)
    plan.schedule(*batch)
    return plan.run(*qkv)


def test_schedules_and_runs_keep_their_order(target):
    m, plan = Maker(target.device), new_plan(target.device)
    batches, qkv = [m.table(3), m.lists(3), m.table(3)], m.qkv(3)

    def step():
        outs = []
        for batch in batches:
            plan.schedule(*batch)
            outs.append(plan.run(*qkv))
        return outs[::-1]

    expected = [plain_attention(target.device, batch, qkv) for batch in batches[::-1]]
    assert_same_bits(compiled(step)(), expected)


@pytest.mark.parametrize("parts", ["schedule", "run", "schedule run", "whole"])
def test_lengths_are_read_by_the_schedule_and_page_ids_by_the_run(target, parts):
    m, plan = Maker(target.device), new_plan(target.device)
    (query_indptr, kv), qkv = m.table(3), m.qkv(3)
    later = pw.BlockTable((kv.pages + 2) % 12, kv.kv_lens.clone())

    def schedule():
        kv.pages.add_(1)  # A compiler then schedules on a copy.
        plan.schedule(query_indptr, kv)
        kv.kv_lens.sub_(3)

    def run():
        kv.pages.add_(1).remainder_(12)
        return plan.run(*qkv)

    first, second = (compiled(f) if f.__name__ in parts else f for f in (schedule, run))

    def whole():
        first()
        return second()

    out = (compiled(whole) if parts == "whole" else whole)()
    assert_same_bits(out, plain_attention(target.device, (query_indptr, later), qkv))


def test_a_compiled_run_reports_faults_and_a_missing_schedule(target):
    m, plan = Maker(target.device), new_plan(target.device)
    (query_indptr, kv), qkv = m.table(3), m.qkv(3)
    run = compiled(lambda: plan.run(*qkv))
    with pytest.raises(ValueError, match="schedule"):
        run()
    plan.schedule(query_indptr, kv._replace(pages=kv.pages + 12))
    run()
    assert plan.take_status() == pw.Status.BAD_PAGE_ID


def test_a_graph_does_not_keep_its_plan_and_cannot_outlive_it():
    m, plan, graphs = Maker("cpu"), new_plan("cpu"), []

    def keep(graph, inputs):
        graphs.append(lambda: graph(*inputs))
        return graph

    compiled(lambda plan, batch: plan.schedule(*batch), keep)(plan, m.table(3))
    reference = weakref.ref(plan)
    del plan
    gc.collect()
    assert reference() is None
    with pytest.raises(ValueError, match="the plan is gone"):
        graphs[0]()


def test_alike_draws_are_fresh_and_follow_the_default_generator(target):
    # A gradient makes the compiler look for common subexpressions.
    scores = torch.zeros(64, 1000, device=target.device, requires_grad=True)
    draw = compiled(lambda: (pw.sample(scores), pw.sample(scores), scores.sum()))
    torch.manual_seed(0)
    draws = [*draw()[:2], *draw()[:2]]
    assert len({tuple(each.tolist()) for each in draws}) == 4
    torch.manual_seed(0)
    assert_same_bits(draw()[:2], draws[:2])


def attend_with_a_variant(device):
    source = 'float score(float s, Place at) {\n  return s * gain + bias[at.key] * n;  // """\n}'
    kinds = {"tensors": {"bias": torch.float32}, "scalars": {"gain": "float32", "n": "int32"}}
    m, variant = Maker(device), pw.Variant(source, **kinds)
    qkv, values = [m.randn(9, 2, 64) for _ in "qkv"], {"gain": 0.5, "bias": m.rand(9), "n": 3}
    return lambda: pw.attention(*qkv, variant=variant, variant_args=values), variant, values


@pytest.mark.only("gpu")
def test_variant(target):
    attend, _, _ = attend_with_a_variant(target.device)
    assert_same_bits(compiled(attend, "inductor")(), attend())


def test_variant_reaches_the_native_call_whole(monkeypatch):
    (attend, variant, values), calls = attend_with_a_variant("cpu"), []
    monkeypatch.setattr(_options, "call", lambda *arguments: calls.append(arguments[-1]))
    torch.compile(attend, fullgraph=True, options={"cpp.vec_isa_ok": False})()
    (options,) = calls
    assert options["variant"].__getstate__() == variant.__getstate__()
    assert options["variant_args"] == values
    assert type(options["variant_args"]["n"]) is int


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pw.norm(x, epsilon=1.0), "norm: epsilon is not an argument"),
        (lambda x: pw.norm(x, x=x), "norm: x is given twice"),
        (lambda x: pw.norm(x, x, x, "rms"), "norm: it takes 3 arguments by position"),
        (lambda x: pw.top_k(x, ties="lower"), "top_k: k is missing"),
        (lambda x: pw.norm(x, weight=2.0), "norm: weight is of type float"),
        (lambda x: pw.norm(x, x[0, :8]), "norm: weight has shape"),
        (lambda x: pw.apply_rope(x, rope=pw.RopeRamp()), "apply_rope: rope is of type RopeRamp"),
        (lambda x: pw.attention(x, x, x, mask=[pw.TreeMask(x)] * 2), "one of each kind"),
        (lambda x: pw.sample(x, offset=3), "they need an int or tensor seed"),
    ],
)
def test_bad_arguments_are_named(call, message):
    # With fullgraph=True, PyTorch quotes in an error of its own what is raised while it traces.
    with pytest.raises((RuntimeError, ValueError), match=message):
        compiled(call, "eager")(torch.ones(3, 64))


def test_a_generator_breaks_the_graph_and_draws_as_in_eager():
    scores, generator = torch.zeros(64, 1000), torch.Generator()

    def draw():
        return pw.sample(scores, seed=generator)

    with pytest.raises(RuntimeError, match="Generator"):
        compiled(draw, "eager")()
    generator.manual_seed(1)
    expected = draw()
    generator.manual_seed(1)
    assert_same_bits(torch.compile(draw, backend="eager")(), expected)


def test_an_op_refuses_to_write_what_it_declares_as_read():
    seed, offset = torch.tensor([1]), torch.tensor([2])
    tensors = {"scores": torch.ones(1, 8), "seed_tensor": seed, "offset_tensor": offset}
    with pytest.raises(ValueError, match="it must be given as offset_written"):
        torch.ops.pagewarp.sample(**tensors, advance=True)
    assert offset == 2


def test_plans_take_only_tensors_of_pytorch():
    indptr = np.zeros(2, np.int32)
    with pytest.raises(TypeError, match="an index is of type ndarray"):
        new_plan("cpu", page_size=None).schedule(indptr, pw.RaggedKV(indptr))
