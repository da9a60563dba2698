"""transformers' continuous batching on pagewarp, against eager attention on each request alone."""

import dataclasses
import importlib
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

transformers = pytest.importorskip("transformers")

from harness import tiny_models  # noqa: E402
from harness.tiny_models import FAMILIES, config_of, make_pair, pair, poison_new_tensors, tokens  # noqa: E402
from transformers.generation.continuous_batching import continuous_api, model_runner  # noqa: E402

import pagewarp  # noqa: E402
from pagewarp.transformers import _forward, _manager  # noqa: E402

pytestmark = [pytest.mark.only("cpu", "gpu"), pytest.mark.kernel_sets("hopper")]
STEPS = 7
BOUND = 0.03  # On the logarithm of a probability.
_PROMPT = tokens(1, 45, "cpu")[0].tolist()
# One is prefilled in chunks, and the last can share its pages.
PROMPTS = [_PROMPT, _PROMPT[30:33], _PROMPT[7:8], _PROMPT[10:26], [*_PROMPT[:35], 5, 6]]


def settings(**changes):
    fields = {field.name for field in dataclasses.fields(transformers.ContinuousBatchingConfig)}
    page = "page_size" if "page_size" in fields else "block_size"
    sizes = {page: 16, "num_blocks": 32, "max_batch_tokens": 32, "max_requests_per_batch": 4}
    return {
        "generation_config": transformers.GenerationConfig(max_new_tokens=STEPS, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            return_logprobs=True, **sizes | changes
        ),
    }


@torch.no_grad()
def worst_error(exact, results):
    assert sorted(result.prompt_ids for result in results) == sorted(PROMPTS)
    errors = []
    for result in results:
        assert result.error is None
        assert len(result.generated_tokens) == STEPS
        ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=exact.device)
        expected = exact(ids).logits[0, -STEPS - 1 : -1].log_softmax(-1).cpu()
        chosen = expected[range(STEPS), result.generated_tokens]
        errors += [torch.tensor(result.logprobs) - chosen, expected.amax(-1) - chosen]
    return torch.cat(errors).abs().max().item()


def batch_error(models, **changes):
    ours, exact = models
    results = ours.generate_batch(PROMPTS, progress_bar=False, **settings(**changes))
    assert ours.config._attn_implementation == "pagewarp"
    return worst_error(exact, list(results.values()))


@pytest.fixture
def schedules(monkeypatch):
    """The form of the keys in each call of `schedule`."""
    seen, schedule = [], pagewarp.AttentionPlan.schedule

    def spy(plan, query_indptr, kv, **hints):
        seen.append(type(kv))
        schedule(plan, query_indptr, kv, **hints)

    monkeypatch.setattr(pagewarp.AttentionPlan, "schedule", spy)
    return seen


@pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
def test_generate_batch(target, schedules, family):
    assert batch_error(pair(family, target.device)) < BOUND
    assert (pagewarp.BlockTable in schedules) == (family in ("llama", "qwen3"))


def test_without_block_tables(target, schedules):
    assert batch_error(pair("llama", target.device), max_blocks_per_request=0) < BOUND
    assert set(schedules) == {pagewarp.RaggedKV}


@pytest.mark.parametrize(
    ("family", "option"), [("gemma2", "window_left"), ("gemma2", "soft_cap"), ("gpt_oss", "sinks")]
)
def test_bound_catches_a_dropped_option(monkeypatch, family, option):
    run = pagewarp.AttentionPlan.run
    monkeypatch.setattr(
        pagewarp.AttentionPlan, "run", lambda *args, **more: run(*args, **more | {option: None})
    )
    assert batch_error(pair(family, "cpu")) > 5 * BOUND


def test_manager(target):
    ours, exact = pair("qwen3", target.device)
    manager = ours.init_continuous_batching(**settings())
    manager.start()
    try:
        for prompt in PROMPTS:
            manager.add_request(prompt, max_new_tokens=STEPS)
        results = [manager.get_result(timeout=120) for _ in PROMPTS]
    finally:
        manager.stop(block=True)
    assert worst_error(exact, results) < BOUND


def test_flash_attention_is_not_swapped_in(monkeypatch, schedules):
    monkeypatch.setattr(continuous_api, "is_flash_attn_3_available", lambda **_: True)
    assert batch_error(pair("llama", "cpu")) < BOUND
    assert schedules


def test_other_names_are_left_alone(schedules):
    _, exact = make_pair(config_of("llama"), "cpu")
    results = exact.generate_batch(PROMPTS, progress_bar=False, **settings())
    assert worst_error(exact, list(results.values())) < BOUND
    assert not schedules


def generates_with_padding(models):
    return tiny_models.generate_error(models, tiny_models.padded("left", "cpu")) < tiny_models.BOUND


def test_generate_never_loses_its_padding_to_a_manager():
    ours, _ = models = make_pair(config_of("llama"), "cpu")
    ours.init_continuous_batching(**settings())
    if ours.config._attn_implementation != "pagewarp":
        with pytest.raises(RuntimeError, match="the model is set up for continuous batching"):
            generates_with_padding(models)
        ours.set_attn_implementation("pagewarp")
    assert generates_with_padding(models)


@pytest.mark.parametrize("change", ["removed", "other parameters"])
def test_a_release_without_the_private_functions(monkeypatch, change):
    manager, mixin = transformers.ContinuousBatchingManager, transformers.GenerationMixin
    monkeypatch.setattr(manager, "switch_to_cb_friendly_attn", lambda self, name: None)
    if change == "removed":
        monkeypatch.delattr(manager, "switch_to_cb_friendly_attn")
    monkeypatch.setitem(sys.modules, _manager._SETTINGS.rstrip(":"), None)
    monkeypatch.setattr(mixin, "init_continuous_batching", lambda self, **_: "started")
    importlib.reload(_manager).admit_pagewarp()
    ours, exact = models = pair("llama", "cpu")
    with pytest.raises(RuntimeError, match="continuous batching is not supported in transformers"):
        ours.generate_batch(PROMPTS, **settings())
    assert exact.init_continuous_batching() == "started"
    assert generates_with_padding(models)


@pytest.mark.parametrize(
    "keywords", [{"cache": object()}, {"block_table": torch.zeros(1, 1)}], ids=["cache", "table"]
)
def test_a_release_with_other_keywords(keywords):
    x, ends = torch.zeros(1, 1, 1, 8).half(), torch.arange(2)
    with pytest.raises(RuntimeError, match="continuous batching is not supported in transformers"):
        _forward.attention(
            torch.nn.Module(), x, x, x, cu_seq_lens_q=ends, cu_seq_lens_k=ends, **keywords
        )


class NoWaiting(TorchDispatchMode):
    """Fails on what would make the host wait for a GPU, or copy to it."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert not waits & set(function.tags), function
        assert function is not torch.ops.aten.lift_fresh.default
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_padded_steps_that_run_twice_and_never_wait(monkeypatch, schedules, family):
    """What CUDA graphs ask for, without a GPU."""
    runner, passes = model_runner.ModelRunner, []
    step = runner._forward_process_and_sample

    def twice(*args):
        for _ in range(2):
            before = len(schedules)
            step(*args)
            passes.append(len(schedules) - before)

    def attention(*args, **kwargs):
        with NoWaiting():
            out, _ = _forward.attention(*args, **kwargs)
        assert out.isfinite().all()
        return out, None

    monkeypatch.setattr(runner, "pad_inputs", property(lambda _: True, lambda *_: None), False)
    if family == "llama":  # A ring of keys for a window cannot be written twice.
        monkeypatch.setattr(runner, "_forward_process_and_sample", twice)
    poison_new_tensors(monkeypatch)
    monkeypatch.setitem(
        transformers.AttentionInterface._global_mapping, _manager.PAGED_NAME, attention
    )
    sizes = {"q_padding_interval_size": 16, "kv_padding_interval_size": 64}
    assert batch_error(pair(family, "cpu"), use_cuda_graph=False, **sizes) < BOUND
    assert set(passes) == ({1} if family == "llama" else set())


def test_compiled_steps(request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    torch.compiler.reset()
    config = transformers.CompileConfig(backend="aot_eager", mode=None, dynamic=True)
    # As `default_compile_level` asks, unless transformers' own cache breaks the graph.
    breaks = getattr(continuous_api.PagedAttentionCache.update, "_torchdynamo_disable", False)
    whole = dataclasses.replace(config, fullgraph=not breaks)
    compiled = {"varlen_compile_config": whole, "decode_compile_config": config}
    assert (
        batch_error(make_pair(config_of("llama"), "cpu"), use_cuda_graph=False, **compiled) < BOUND
    )


@pytest.mark.only("gpu")
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_graphs(target, monkeypatch, family):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))
    sizes = {"q_padding_interval_size": 16, "kv_padding_interval_size": 64}
    assert batch_error(pair(family, target.device), use_cuda_graph=True, **sizes) < BOUND
    assert replays
