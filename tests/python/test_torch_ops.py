"""Every op of `pagewarp.torch`: PyTorch's checks, what it writes, and compiled against eager."""

import pytest
import torch
from harness.torch_calls import CALLS, Maker, assert_same_bits, bits, tensors_of

pytestmark = [pytest.mark.only("cpu", "gpu"), pytest.mark.kernel_sets("hopper")]
each_call = pytest.mark.parametrize("name", CALLS)

# A plan's state stands for memory that the op is not given, and a call need not use its workspace.
MAY_STAY = {"state", "workspace"}


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


def invoke(function, args, kwargs):
    return function(*args, **kwargs)


def written_slots(op):
    return {each.name for each in op._schema.arguments if each.alias_info}


def traced(call):
    """Dynamo's graph of a call, which has not run yet, and its inputs."""

    def backend(graph, _):
        def stop(*inputs):
            raise InterruptedError(graph, inputs)

        return stop

    torch.compiler.reset()
    with pytest.raises(InterruptedError) as stopped:
        torch.compile(invoke, backend=backend, fullgraph=True, dynamic=False)(*call)
    return stopped.value.args


class Checker(torch.fx.Interpreter):
    """Runs a graph that Dynamo traced, and checks each of its ops on the way."""

    def __init__(self, graph, seen):
        super().__init__(graph)
        self.seen = seen

    def call_function(self, function, args, kwargs):
        if function is torch.empty:
            return Maker(kwargs["device"]).poison(*args[0], dtype=kwargs["dtype"])
        if getattr(function, "namespace", None) != "pagewarp" or function._schema.returns:
            return function(*args, **kwargs)
        if function not in self.seen:
            torch.library.opcheck(function, (), dict(kwargs))
        self.seen.setdefault(function, set()).update(check_writes(function, kwargs))
        return None


def check_writes(op, kwargs):
    """The memory that changes is exactly what the schema declares. Returns the slots written."""
    before = {name: [bits(each) for each in tensors_of(value)] for name, value in kwargs.items()}
    op(**kwargs)
    declared = written_slots(op) & kwargs.keys()
    free = {kwargs[name].data_ptr() for name in declared}
    for name, value in kwargs.items():
        for tensor, old in zip(tensors_of(value), before[name], strict=True):
            if torch.equal(bits(tensor), old):
                assert name not in declared - MAY_STAY, f"{op} declares {name}, but left it alone"
            else:
                assert tensor.data_ptr() in free, f"{op} wrote {name}, but does not declare it"
    return declared


@pytest.fixture
def check_ops(monkeypatch):
    """Checks the ops of these calls, and returns the slots that each op wrote."""
    # opcheck finds writes with allclose, which PyTorch lacks for FP8.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: allclose(a.double(), b.double(), **k))

    def check(device, names):
        seen = {}
        for name in names:
            call = CALLS[name](Maker(device), 7)  # This keeps its plan alive.
            graph, inputs = traced(call)
            Checker(graph, seen).run(*inputs)
        return seen

    return check


def test_every_op_passes_opcheck_and_writes_what_it_declares(check_ops):
    seen = check_ops("cpu", CALLS)
    names = [name for name in torch.ops.pagewarp if not name.startswith("_") and name != "name"]
    ops = [getattr(torch.ops.pagewarp, name).default for name in names]
    assert len(ops) == 27
    assert {op: written_slots(op) - MAY_STAY for op in ops} == {
        op: slots - MAY_STAY for op, slots in seen.items()
    }


@each_call
def test_one_compile_serves_every_size_with_the_bits_of_eager(target, name, request, check_ops):
    is_a_variation = name != "attention_plan" and any(name.startswith(f"{n}_") for n in CALLS)
    if is_a_variation and not request.config.getoption("full"):
        pytest.skip("needs --full")
    if target.device != "cpu":  # Here, so that one worker compiles the kernels for both checks.
        assert check_ops(target.device, [name])
        torch.compiler.reset()
    compiled = torch.compile(invoke, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in (7, 13, 5):
        expected, actual = (CALLS[name](Maker(target.device, n), n) for _ in range(2))
        with torch.compiler.set_stance("default" if n == 7 else "fail_on_recompile"):
            result = compiled(*actual)
        wanted = invoke(*expected)
        for call in (expected, actual):
            call.kwargs.pop("workspace", None)
        assert_same_bits((result, actual), (wanted, expected))
