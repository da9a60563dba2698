"""The example engine's results, against transformers."""

from contextlib import contextmanager

import pytest
import torch
from harness.mirror import send_calls_to
from harness.saved_models import TINY, edit_json, random_prompts, save_model
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

# isort: split
import engine_accuracy as accuracy
from engine import runner
from engine.cache import PAGE_SIZE
from engine.checkpoint import Checkpoint
from engine.linear import LINEARS, Rows
from engine.scheduler import Request, Scheduler
from engine.text import Tokenizer
from huggingface_hub import hf_hub_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_SETTINGS = {
    "model_type": "llama",
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "initializer_range": 1 / 24,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
    "tie_word_embeddings": True,
}
LENGTHS = (1, 16, 25, 47, 70)
# Other tests hold the kernel sets to the same results.
pytestmark = pytest.mark.kernel_sets("hopper")
on_cpu_and_gpu = pytest.mark.only("cpu", "gpu")


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


def new_requests(max_tokens=(9, 3, 20, 1, 12)):
    prompts = zip(random_prompts(LENGTHS), max_tokens, strict=True)
    return [Request(prompt, count, seed) for seed, (prompt, count) in enumerate(prompts)]


def assert_as_accurate_as_transformers(name, device, prompts):
    ours, theirs = torch.tensor(accuracy.compare(name, device, prompts)).T
    assert ours.norm() <= 1.5 * theirs.norm()
    assert ours.max() <= 1.5 * theirs.max() < 0.15


def test_real_model():
    try:
        for file in ("config.json", "tokenizer_config.json", "tokenizer.json", "model.safetensors"):
            hf_hub_download(SMOLLM, file)
    except Exception as error:
        pytest.skip(f"{SMOLLM} cannot be downloaded: {error}")
    tokenizer = Tokenizer(SMOLLM, SMOLLM_SETTINGS["vocab_size"])
    prompts = [tokenizer.encode(prompt) for prompt in accuracy.PROMPTS]
    assert min(map(len, prompts)) > accuracy.STEP_TOKENS
    assert_as_accurate_as_transformers(SMOLLM, "cpu", prompts)


@on_cpu_and_gpu
def test_real_shape_with_random_weights(target, tmp_path, pytestconfig):
    if target.device == "cpu" and not pytestconfig.getoption("full"):
        pytest.skip("on the CPU it needs --full")
    name = save_model(tmp_path, SMOLLM_SETTINGS)
    assert_as_accurate_as_transformers(name, target.device, random_prompts(LENGTHS, 49152))
    (tmp_path / "model.safetensors").unlink()  # pytest would keep its 270 MB.


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama3": {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    "biases": {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.01},
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2"},
    "qwen3": {"model_type": "qwen3", "head_dim": 64, "hidden_size": 128},
}


@on_cpu_and_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_families(target, family, tmp_path):
    if target.device != "cpu" and family not in ("biases", "qwen3"):
        pytest.skip("it makes no call on a GPU that the others do not")
    name = save_model(tmp_path, TINY | FAMILIES[family], max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_as_accurate_as_transformers(name, target.device, random_prompts(LENGTHS))


def test_float16_with_the_older_names_of_settings(tmp_path):
    name = save_model(tmp_path, dtype=torch.float16)
    older = {"rope_theta": 300.0, "rope_scaling": {"type": "linear", "factor": 4.0}}
    edit_json(tmp_path / "config.json", rope_parameters=None, dtype=None, **older)
    edit_json(tmp_path / "config.json", torch_dtype="float16")
    config = Checkpoint(name).config
    assert (config.dtype, config.rope.theta, config.rope.scale) == (torch.float16, 300, 4)
    assert_as_accurate_as_transformers(name, "cpu", random_prompts(LENGTHS))


@on_cpu_and_gpu
@pytest.mark.parametrize(("weights", "fp8", "bound"), [
    ("16bit", True, 0.08), ("fp8", False, 0.17), ("fp8", True, 0.17), ("int4", False, 0.5),
])  # fmt: skip
def test_quantised_models(target, tiny, weights, fp8, bound):
    requests = new_requests()
    found = accuracy.engine_logits(accuracy.load(tiny, target.device, weights), requests, fp8=fp8)
    exact = accuracy.peer_logits(tiny, "cpu", torch.float32, requests)
    assert bound / 4 < max(accuracy.errors(found, exact)) < bound


@on_cpu_and_gpu
@pytest.mark.parametrize("weights", ["fp8", "int4"])
def test_quantisers_are_exact_on_weights_that_they_can_hold(target, weights):
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    if weights == "int4":  # Each group has both ends of its range, and its own zero and scale.
        codes = integers(0, 16, 192, 3, 128)
        codes[..., 0], codes[..., 1] = 0, 15
        weight = (codes - integers(0, 16, 192, 3, 1)) * 2.0 ** integers(-6, -2, 192, 3, 1)
        weight = weight.flatten(1)[:, :320]
    else:
        weight = integers(-7, 8, 192, 320).index_fill(1, torch.tensor(0), 7)
        weight = weight * 2.0 ** integers(-6, -2, 192, 1)
    weight[5] = 0
    x, bias = integers(-7, 8, 3, 320).index_fill(1, torch.tensor(0), 7), integers(-9, 9, 192)
    x, weight, bias = (tensor.to(target.device, torch.bfloat16) for tensor in (x, weight, bias))
    exact = x.double() @ weight.double().T + bias.double()
    found = LINEARS[weights](weight, bias)(Rows(x)).double()
    torch.testing.assert_close(found, exact, rtol=2**-7, atol=0.05)


@on_cpu_and_gpu
@pytest.mark.parametrize("options", [
    {"step_tokens": 1}, {"step_tokens": 7}, {"step_tokens": 200}, {"max_batch": 1},
    {"max_batch": 3}, {"pages": 6}, {"pages": 8, "step_tokens": 3},
], ids=str)  # fmt: skip
def test_logits_do_not_depend_on_chunks_or_waiting(target, tiny, options):
    requests = new_requests()
    found = accuracy.engine_logits(accuracy.load(tiny, target.device), requests, **options)
    exact = accuracy.peer_logits(tiny, "cpu", torch.float32, requests)
    assert [len(request.output) for request in requests] == [9, 3, 20, 1, 12]
    for request, rows, exact_rows in zip(requests, found, exact, strict=True):
        assert max(accuracy.errors(rows, exact_rows)) < 0.03
        assert request.output == rows.argmax(1).tolist()


@pytest.mark.only("gpu")
def test_a_decode_step_is_one_replay(target, tiny, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    accuracy.engine_logits(accuracy.load(tiny, target.device), [Request([1, 2, 3], 6)])
    assert len(replays) == 5


def test_draws_depend_on_the_seed_alone(tmp_path):
    # In float16, rounding is too small to move any of these draws.
    model = accuracy.load(save_model(tmp_path, dtype=torch.float16), "cpu")

    def outputs(requests, **options):
        accuracy.engine_logits(model, requests, temperature=1.0, **options)
        return [request.output for request in requests]

    usual = outputs(new_requests())
    for options in ({"step_tokens": 1}, {"step_tokens": 200}, {"pages": 6}, {"max_batch": 2}):
        assert outputs(new_requests(), **options) == usual
    assert outputs(new_requests()[::-1]) == usual[::-1]
    first, second = outputs([Request([1], 9, seed) for seed in (0, 1)])
    assert first != second


def test_each_token_has_a_fresh_random_number(tiny):
    model, request = accuracy.load(tiny, "cpu"), Request([1], 20)
    model.head = torch.zeros_like(model.head)
    accuracy.engine_logits(model, [request], temperature=1.0)
    assert len(set(request.output)) > 15


@pytest.mark.only("sim")
@pytest.mark.kernel_sets("hopper", "portable")
@pytest.mark.parametrize(("weights", "fp8", "bound"), [
    ("16bit", False, 0.02), ("fp8", True, 0.2), ("int4", False, 0.5),
])  # fmt: skip
def test_on_the_real_kernels(target, weights, fp8, bound, tmp_path, monkeypatch, pytestconfig):
    if not pytestconfig.getoption("full"):
        pytest.skip("it compiles many kernels, so it needs --full")
    name = save_model(tmp_path, TINY | {"model_type": "qwen3", "head_dim": 64})
    requests = [Request(prompt, 3) for prompt in random_prompts((3, 30, 5))]
    calls = send_calls_to(target, monkeypatch)
    found = accuracy.engine_logits(accuracy.load(name, "cpu", weights), requests, fp8=fp8)
    exact = accuracy.peer_logits(name, "cpu", torch.float32, requests)
    assert {"attention_plan", "norm", "apply_rope", "gated_activation", "sample"} <= calls
    assert max(accuracy.errors(found, exact)) < bound
    assert [request.output for request in requests] == [rows.argmax(1).tolist() for rows in found]


class Operators(TorchDispatchMode):
    """Records PyTorch's calls, but for those that only allocate or make views."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__.split(".")[0])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(("weights", "fp8"), [("16bit", False), ("fp8", True), ("int4", False)])
def test_decode_step_has_no_stray_pytorch_kernel(tiny, weights, fp8):
    model = accuracy.load(tiny, "cpu", weights)
    cache = accuracy.poisoned_cache(model, 4, fp8=fp8)
    step = runner.DecodeStep(model, cache, runner.Sampling(1.0, 50, 0.9), rows=4)
    with Operators() as called:
        step.enqueue(step.batch)
    assert called.names == ["index_select", *["mm"] * (9 if weights == "16bit" else 1)]
    # That batch was all padding, as in the call before a capture.
    for tensor in (tensor for layer in cache.layers for tensor in layer if tensor is not None):
        assert (tensor.view(torch.uint8) == 0xFF).all()


def test_steps_with_a_stand_in_for_graphs(tiny, monkeypatch):
    """Like a graph, the stand-in runs nothing as it captures, and replays on the same tensors."""
    graphs, enqueue = [], runner.Step.enqueue

    class Graph:
        capturing, replays = False, 0

        def replay(self):
            self.replays += 1
            enqueue(*self.call)

    @contextmanager
    def capturing(graph):
        graphs.append(graph)
        with monkeypatch.context() as patch:
            patch.setattr(runner.Step, "enqueue", lambda *call: setattr(graph, "call", call))
            yield

    model = accuracy.load(tiny, "cpu")
    usual = accuracy.engine_logits(model, new_requests(), temperature=1.0)
    monkeypatch.setattr(runner, "uses_graphs", lambda _: True)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    replayed = accuracy.engine_logits(model, new_requests(), temperature=1.0)
    assert all(map(torch.equal, replayed, usual))
    assert sorted(len(graph.call[1].tokens) for graph in graphs) == [1, 2, 4]
    assert sum(graph.replays for graph in graphs) > 10


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 50), st.integers(1, 14)), min_size=1, max_size=12),
    pages=st.integers(4, 12),
    max_batch=st.integers(1, 5),
    step_tokens=st.integers(1, 40),
)
def test_scheduler_loses_no_request_and_no_page(sizes, pages, max_batch, step_tokens):
    scheduler = Scheduler(pages=pages, context=64, max_batch=max_batch, step_tokens=step_tokens)
    requests = [Request(list(range(n)), most, stop_tokens={30}) for n, most in sizes]
    fed, arriving = {request: [] for request in requests}, requests[::-1]
    scheduler.add(arriving.pop())
    while chunks := scheduler.next_chunks():
        assert len(chunks) <= max_batch
        assert sum(len(chunk.tokens) for chunk in chunks) <= step_tokens
        held = [page for request in requests for page in request.pages]
        assert sorted(held + scheduler.free_pages) == list(range(pages))
        for chunk in chunks:
            fed[chunk.request] += chunk.tokens
            assert len(fed[chunk.request]) <= len(chunk.request.pages) * PAGE_SIZE
            scheduler.advance(chunk, chunk.tokens[-1] + 1)  # The model counts.
        if arriving:
            scheduler.add(arriving.pop())
    for request, (n, most) in zip(requests, sizes, strict=True):
        end = min(n + most, 31) if n <= 30 else n + most
        assert (fed[request], request.output) == (list(range(end - 1)), list(range(n, end)))
    assert len(scheduler.free_pages) == pages
