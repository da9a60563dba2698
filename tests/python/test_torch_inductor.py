"""Whole steps through Inductor: caches are written in place, and plans see the right page ids."""

import pytest
import torch
from harness.torch_calls import Maker, assert_same_bits, new_plan
from torch._inductor.utils import run_and_get_code

import pagewarp.torch as pw
from pagewarp import _native

pytestmark = [pytest.mark.only("cpu", "gpu"), pytest.mark.kernel_sets("hopper")]

# These spare a cold machine half a minute of probing and precompiling for two tiny kernels.
QUICK = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()
    # The keys of these caches do not cover pagewarp's source. A pool of compilers starts slowly.
    with torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1):
        yield


@pytest.fixture
def caches_written(monkeypatch):
    """The storage of each cache that reaches the native `append_kv`."""
    seen, function = set(), _native.function

    def append_kv(*values):
        seen.update(cache.untyped_storage().data_ptr() for cache in values[2:4])
        return function("append_kv")(*values)

    monkeypatch.setattr(
        _native, "function", lambda n: append_kv if n == "append_kv" else function(n)
    )
    return seen


class Model(torch.nn.Module):
    """Two layers over one combined cache, which itself is part of a larger buffer."""

    def __init__(self, device):
        super().__init__()
        m = Maker(device)
        self.plan = new_plan(device)
        self.register_buffer("cache", m.randn(2, 2, 2, 12, 16, 2, 64)[1])
        self.register_buffer("offset", m.ints([0], torch.int64))
        self.qkv, self.gate_up, self.down = (
            m.packed(512, 256),
            m.packed(512, 256),
            m.packed(256, 256),
        )
        self.gain = torch.nn.Parameter(m.randn(256))

    def forward(self, x, positions, slots, query_indptr, kv):
        # The page ids are a buffer of the compiler's own.
        self.plan.schedule(query_indptr, pw.BlockTable(11 - kv.pages, kv.kv_lens))
        residual = torch.zeros_like(x)
        for k_cache, v_cache in self.cache:
            qkv = pw.packed_gemm(pw.norm(x, self.gain, residual=residual), self.qkv)
            q, k, v = qkv.unflatten(1, (8, 64)).split([4, 2, 2], 1)
            pw.apply_rope(q, k, positions, q_out=q, k_out=k)
            pw.append_kv(k, v, k_cache, v_cache, slots)
            x = self.plan.run(q, k_cache, v_cache, causal=True).flatten(1)
            pw.norm(x, self.gain, residual=residual, out=x)
            x = pw.packed_gemm(pw.gated_activation(pw.packed_gemm(x, self.gate_up)), self.down)
        return x, pw.sample(x, top_p=0.9, seed=1, offset=self.offset, advance=True)


def step_inputs(device, n, seed):
    m = Maker(device, seed)
    return m.randn(2 * n, 256), m.randint(99, 2 * n), m.slots(2 * n), *m.table(n)


def compare_steps(device, eager, model, compiled, sizes):
    for seed, n in enumerate(sizes):
        inputs = step_inputs(device, n, seed)
        assert_same_bits(compiled(*inputs), eager(*inputs))
        assert_same_bits((model.cache._base, model.offset), (eager.cache._base, eager.offset))
    assert model.plan.take_status() == pw.Status.OK


def test_transformer_step(target, caches_written):
    eager, model = Model(target.device), Model(target.device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, options=QUICK)
    with torch.inference_mode():
        inputs = step_inputs(target.device, 7, 99)
        result, (*_, code) = run_and_get_code(compiled, *inputs)
        assert caches_written == {model.cache.untyped_storage().data_ptr()}
        assert "pagewarp.append_kv" in code
        assert "aten.copy_" not in code
        assert_same_bits(result, eager(*inputs))
        with torch.compiler.set_stance("fail_on_recompile"):
            compare_steps(target.device, eager, model, compiled, (13, 5, 2))


@pytest.mark.only("gpu")
def test_transformer_step_in_cuda_graphs(target, caches_written):
    eager, model = Model(target.device), Model(target.device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, mode="reduce-overhead")
    strict = torch._inductor.config.patch({"triton.cudagraph_or_error": True})
    with torch.inference_mode(), strict:
        # Each size is warmed up, then captured, then replayed.
        compare_steps(target.device, eager, model, compiled, (7, 7, 7, 5, 5, 5, 7, 5))
        caches_written.clear()
        compiled(*step_inputs(target.device, 7, 99))
    assert not caches_written, "a replay calls no op"


def append_parts(k, v, k_cache, v_cache, slots):
    pw.append_kv(k, v, k_cache, v_cache, slots)


def halves(buffer):
    return buffer.view(4, 6, 16, 2, 64)[1:3].unbind()


def append_whole(k, v, cache, slots):
    pw.append_kv(k, v, *cache.unbind(1), slots)


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("function", "views"),
    [
        (append_parts, halves),
        (append_parts, lambda buffer: buffer.view(12, 2, 16, 2, 64).unbind(1)),
        (append_whole, lambda buffer: [buffer.view(3, 4, 2, 16, 2, 64)[1]]),
    ],
    ids=["halves", "interleaved", "split inside"],
)
def test_views_of_one_cache_are_written_in_place(target, caches_written, function, views, dynamic):
    m = Maker(target.device)
    k, v, slots = m.randn(7, 2, 64), m.randn(7, 2, 64), m.slots(7)
    expected, actual = m.poison(24 * 2048), m.poison(24 * 2048)
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, options=QUICK)
    try:
        _, (code,) = run_and_get_code(compiled, k, v, *views(actual), slots)
    except ValueError as error:
        # Newer releases insist on copying one of two halves, which must be refused.
        assert torch.__version__ >= "2.12"
        assert views is halves
        assert "k_cache and v_cache enter the graph as two views" in str(error)
        assert_same_bits(actual, expected)
        return
    assert caches_written == {actual.untyped_storage().data_ptr()}
    assert "= empty_strided_c" not in code.partition("def call(")[2]
    function(k, v, *views(expected), slots)
    assert_same_bits(actual, expected)


def keep_the_old_values(buffer, x):
    old = buffer.clone()
    pw.norm(x, out=buffer[1])
    return old, buffer.clone()


def write_a_clone(buffer, x):
    new = buffer.clone()
    pw.norm(x, out=new[1])
    return new, buffer.clone()


@pytest.mark.parametrize(
    ("function", "backend", "dynamic"),
    [
        (keep_the_old_values, "inductor", False),
        (write_a_clone, "inductor", True),
        (keep_the_old_values, "aot_eager", False),
    ],
)
def test_a_write_to_a_copied_buffer_is_right_or_refused(function, backend, dynamic):
    options = QUICK if backend == "inductor" else None
    compiled = torch.compile(
        function, fullgraph=True, dynamic=dynamic, backend=backend, options=options
    )
    for part in (1, 2):
        m = Maker("cpu")
        expected, x = m.randn(4, 3, 7, 64), m.randn(7, 64)
        actual, refusal = expected.clone(), None
        try:
            result = compiled(actual[part], x)
        except ValueError as error:
            refusal = str(error)
        if refusal is None:
            assert_same_bits(result, function(expected[part], x))
        else:
            assert "out is part of a buffer that PyTorch copies" in refusal
        assert_same_bits(actual, expected)


def test_output_rows_that_start_at_a_changing_token(target):
    def step(first, second):
        out = first.new_empty(first.shape[0] + second.shape[0], 256)
        pw.norm(first, out=out[: first.shape[0]])
        pw.norm(second, out=out[first.shape[0] :])
        return out

    m, compiled = (
        Maker(target.device),
        torch.compile(step, fullgraph=True, dynamic=True, options=QUICK),
    )
    for stance, sizes in (("default", (7, 3)), ("fail_on_recompile", (4, 9))):
        rows = [m.randn(n, 256) for n in sizes]
        with torch.compiler.set_stance(stance):
            assert_same_bits(compiled(*rows), step(*rows))
