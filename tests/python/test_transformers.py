"""transformers' `forward` and `generate` on pagewarp, against eager attention in float32."""

import functools
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_map_only

transformers = pytest.importorskip("transformers")

from harness import tiny_models  # noqa: E402
from harness.tiny_models import (  # noqa: E402
    BOUND,
    FAMILIES,
    config_of,
    error,
    forward_error,
    generate_error,
    make_pair,
    padded,
    pair,
    poison_new_tensors,
    tokens,
)
from transformers import masking_utils  # noqa: E402

import pagewarp  # noqa: E402
from pagewarp.transformers import _batch, _mask, _patterns, _steps, _tracing  # noqa: E402

pytestmark = [pytest.mark.only("cpu", "gpu"), pytest.mark.kernel_sets("hopper")]
every_family = pytest.mark.parametrize("family", FAMILIES)
LENGTHS = ((9, 1, 14), (20, 4))


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each `schedule` and `run`. Outputs start as NaN."""
    poison_new_tensors(monkeypatch)
    seen = {"schedule": [], "run": []}

    def spy(name, method):
        def wrapper(plan, *args, **kwargs):
            seen[name].append((args, kwargs))
            return method(plan, *args, **kwargs)

        return wrapper

    for name in seen:
        method = getattr(pagewarp.AttentionPlan, name)
        monkeypatch.setattr(pagewarp.AttentionPlan, name, spy(name, method))
    return seen


def has_masks(calls):
    return any("mask" in options for _, options in calls["run"])


def packed_inputs(device):
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS])
    ids = tokens(*positions.shape, device)
    return {"input_ids": ids, "position_ids": positions.to(device), "use_cache": False}


@pytest.mark.parametrize("side", ["left", "right", None])
@pytest.mark.parametrize("family", [*FAMILIES, "mistral", "gpt2"])
def test_forward(target, calls, family, side):
    inputs = padded(side, target.device) if side else {"input_ids": tokens(2, 150, target.device)}
    for use_cache in (False, True):  # The keys are laid out differently.
        assert forward_error(pair(family, target.device), **inputs, use_cache=use_cache) < BOUND
    assert len(calls["run"]) == 4
    assert not has_masks(calls)


def test_rows_that_are_all_padding(target, calls):
    inputs = padded("left", target.device, (5, 0, 3, 0))
    assert forward_error(pair("gpt_oss", target.device), **inputs) < BOUND


def test_bfloat16():
    models = make_pair(config_of("llama"), "cpu", torch.bfloat16)
    assert forward_error(models, **padded("left", "cpu")) < 8 * BOUND


def test_float32_under_autocast(target):
    ours, exact = make_pair(config_of("llama"), target.device, torch.float32)
    ours = torch.autocast(ours.device.type, torch.float16)(ours)
    assert forward_error((ours, exact), **padded("left", target.device)) < BOUND


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("gemma2", "window_left"),
        ("gemma2", "soft_cap"),
        ("gemma2", "scale"),
        ("gpt_oss", "window_left"),
        ("gpt_oss", "sinks"),
        ("llama", "causal"),
    ],
)
def test_bound_catches_a_dropped_option(monkeypatch, family, option):
    run = pagewarp.AttentionPlan.run

    def without_option(plan, *args, **options):
        del options[option]
        return run(plan, *args, **options)

    monkeypatch.setattr(pagewarp.AttentionPlan, "run", without_option)
    assert generate_error(pair(family, "cpu"), padded("left", "cpu")) > 5 * BOUND


@every_family
def test_bound_catches_dropped_padding(family):
    ours, exact = pair(family, "cpu")
    models = (lambda input_ids, attention_mask: ours(input_ids), exact)
    assert forward_error(models, **padded("left", "cpu")) > 5 * BOUND


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
def test_generate(target, calls, family, side, cache):
    if target.device != "cpu" and (family, side) == ("gemma2", "right"):
        pytest.skip("a cap with a mask would compile kernels that no other case needs")
    models, inputs = pair(family, target.device), padded(side, target.device)
    assert generate_error(models, inputs, cache_implementation=cache) < BOUND
    assert has_masks(calls) == (side == "right")  # New tokens then leave a gap.


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("lengths", [(3, 3), (1, 3)])
def test_generate_until_the_window_is_full(target, cache, lengths):
    inputs = padded("left", target.device, lengths)
    assert generate_error(pair("gemma2", target.device), inputs, cache_implementation=cache) < BOUND


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_chunked_prefill(target, cache):
    models, inputs = pair("gpt_oss", target.device), padded("left", target.device)
    assert generate_error(models, inputs, cache_implementation=cache, prefill_chunk_size=5) < BOUND


@every_family
def test_beam_search(target, family):
    models, inputs = pair(family, target.device), padded("left", target.device)
    assert generate_error(models, inputs, num_beams=3) < BOUND


@every_family
@torch.no_grad()
def test_assisted_decoding(target, calls, family):
    ours, exact = pair(family, target.device)
    assistant, _ = make_pair(config_of("llama", num_hidden_layers=1), target.device)
    assistant.generation_config.update(num_assistant_tokens=3, assistant_confidence_threshold=0.0)
    result = ours.generate(
        tokens(1, 11, target.device),
        assistant_model=assistant,
        max_new_tokens=8,
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = exact(result.sequences).logits[0, 10:-1]
    assert error(torch.cat(result.logits), expected) < BOUND
    assert any(len(q) == 4 for (q, _, _), _ in calls["run"])  # It verified three drafts at once.


@torch.no_grad()
def each_alone(model, inputs):
    lengths = [*LENGTHS[0], *LENGTHS[1]]
    ids = inputs["input_ids"]
    logits = [model(sequence[None]).logits[0] for sequence in ids.flatten().split(lengths)]
    return torch.cat(logits).unflatten(0, ids.shape)


# gpt-oss does not show its positions to the mask, with any attention.
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "mistral"])
@torch.no_grad()
def test_packed_by_position_ids(target, calls, family):
    ours, exact = pair(family, target.device)
    inputs = packed_inputs(target.device)
    assert error(ours(**inputs).logits, each_alone(exact, inputs)) < BOUND
    assert not has_masks(calls)


@every_family
@torch.no_grad()
def test_packed_by_cu_seq_lens(target, calls, family):
    ours, exact = pair(family, target.device)
    inputs = packed_inputs(target.device)
    ends = torch.tensor([0, *LENGTHS[0], *LENGTHS[1]], device=target.device).cumsum(0)
    # With a cache, transformers does not look at the positions for packing.
    actual = ours(**inputs | {"use_cache": True}, cu_seq_lens_q=ends, cu_seq_lens_k=ends)
    assert error(actual.logits, each_alone(exact, inputs)) < BOUND
    assert len(calls["schedule"]) == (2 if family in ("gemma2", "gpt_oss") else 1)


@pytest.mark.parametrize("kind", ["bool", "additive", "shared"])
@torch.no_grad()
def test_mask_of_the_user(target, kind):
    ours, exact = pair("gpt_oss", target.device)
    ids = tokens(3, 19, target.device)
    torch.manual_seed(0)
    visible = (torch.rand(1 if kind == "shared" else 3, 1, 19, 19) < 0.4) | torch.eye(19).bool()
    additive = torch.where(visible, 0, -torch.inf).to(target.device)
    mask = additive.half() if kind == "additive" else visible.to(target.device)
    expected = exact(ids, attention_mask=additive).logits
    assert error(ours(ids, attention_mask=mask).logits, expected) < BOUND


_BLOCKS = torch.tensor([-1, -1, 0, 0, 0, 0, -1, 1, 1, 1, 1, 1, *[-1] * 9]).expand(4, -1)


@pytest.mark.parametrize(
    ("maker", "options", "structured"),
    [
        ("create_bidirectional_mask", {}, True),
        ("create_bidirectional_sliding_window_mask", {}, False),
        ("create_chunked_causal_mask", {}, False),
        ("create_causal_mask", {"block_sequence_ids": _BLOCKS}, False),
        (
            "create_sliding_window_causal_mask",
            {"or_mask_function": lambda b, h, q, k: k < 4},
            False,
        ),
        ("create_causal_mask", {"and_mask_function": lambda b, h, q, k: (q - k) % 3 == 0}, False),
    ],
)
@torch.no_grad()
def test_other_patterns(target, calls, maker, options, structured):
    ids, padding = padded("left", target.device).values()
    options = {k: v.to(target.device) if torch.is_tensor(v) else v for k, v in options.items()}
    logits = []
    for model in make_pair(config_of("mistral", attention_chunk_size=5), target.device):
        embeds = model.get_input_embeddings()(ids)
        mask = getattr(masking_utils, maker)(model.config, embeds, padding, None, **options)
        logits.append(model(ids, attention_mask=mask).logits[padding.bool()])
    assert error(*logits) < BOUND
    assert has_masks(calls) != structured


def test_encoder_and_decoder(target, calls):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    sizes = {f"{part}_{k}": v for part in ("encoder", "decoder") for k, v in sizes.items()}
    config = transformers.BartConfig(
        vocab_size=tiny_models.VOCABULARY, d_model=128, forced_eos_token_id=None, **sizes
    )
    models = make_pair(config, target.device, auto=transformers.AutoModelForSeq2SeqLM)
    assert generate_error(models, padded("left", target.device), eos_token_id=None) < BOUND
    assert not has_masks(calls)


def test_model_with_attention_of_its_own_gets_a_mask_it_can_add(target):
    assert forward_error(pair("bloom", target.device), **padded("left", target.device)) < BOUND


@pytest.mark.parametrize("layout", ["by_head", "mixed", "misaligned", "expanded"])
@pytest.mark.parametrize("causal", [False, True])
def test_layer_with_no_mask(target, layout, causal):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 9, 64, dtype=torch.float16, device=target.device)
    if layout == "mixed":
        v = v.transpose(1, 2).contiguous().transpose(1, 2)
    elif layout == "misaligned":
        q, k = (torch.nn.functional.pad(x, (1, 0))[..., 1:] for x in (q, k))
    elif layout == "expanded":
        k, v = (x[:1].expand_as(x) for x in (k, v))
    attention = transformers.AttentionInterface()["pagewarp"]
    actual, _ = attention(torch.nn.Module(), q, k, v, None, is_causal=causal)
    expected = torch.nn.functional.scaled_dot_product_attention(
        q.double(), k.double(), v.double(), is_causal=causal
    )
    assert error(actual, expected.transpose(1, 2)) < 0.001


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_step_schedules_once_and_copies_no_keys(calls, monkeypatch, cache):
    monkeypatch.setattr(masking_utils, "sdpa_mask", None)
    ours, _ = make_pair(config_of("llama", num_hidden_layers=3), "cpu")
    result = ours.generate(
        **padded("left", "cpu"),
        max_new_tokens=4,
        cache_implementation=cache,
        return_dict_in_generate=True,
    )
    assert (len(calls["schedule"]), len(calls["run"])) == (4, 12)
    (_, k, v), _ = calls["run"][-1]
    layer = result.past_key_values.layers[-1]
    assert (k.data_ptr(), v.data_ptr()) == (layer.keys.data_ptr(), layer.values.data_ptr())


def test_plans_end_with_their_step(monkeypatch):
    plans, alive, make = weakref.WeakSet(), [], _batch.new_plan

    def new_plan(*args, **spec):
        plans.add(plan := make(*args, **spec))
        alive.append(len(plans))
        return plan

    monkeypatch.setattr(_batch, "new_plan", new_plan)
    gc.disable()
    try:
        pair("gemma2", "cpu")[0].generate(**padded("left", "cpu"), max_new_tokens=5)
        assert (alive, len(plans)) == ([1, 2] * 5, 0)
    finally:
        gc.enable()


def mask_for(model, ids, padding=None):
    return masking_utils.create_causal_mask(
        model.config, model.get_input_embeddings()(ids), padding, None
    )


@torch.no_grad()
def test_a_mask_used_again_with_lengths_changed_in_place(target):
    ours, exact = pair("llama", target.device)
    ids = tokens(1, 12, target.device)
    mask, ends = mask_for(ours, ids), torch.tensor([0, 0, 12], dtype=torch.int32).to(ids.device)
    for split in (3, 8):
        ends[1] = split
        actual = ours(ids, attention_mask=mask, cu_seq_lens_q=ends, cu_seq_lens_k=ends).logits
        parts = [exact(part).logits for part in (ids[:, :split], ids[:, split:])]
        assert error(actual, torch.cat(parts, dim=1)) < BOUND


@torch.no_grad()
def test_threads_that_share_a_mask_share_no_plan(calls):
    attention, x = transformers.AttentionInterface()["pagewarp"], torch.zeros(1, 1, 5, 8).half()
    mask, layers = _patterns.make_mask(1, 5, 5), [torch.nn.Module() for _ in range(3)]
    for layer in layers[:2]:
        attention(layer, x, x, x, mask)
    assert len(calls["schedule"]) == 1
    with ThreadPoolExecutor(1) as other:
        other.submit(attention, layers[2], x, x, x, mask).result()
    assert len(calls["schedule"]) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", ["view", "item", None])
def test_a_mask_edited_in_place(calls, mode, edit):
    ids, padding = padded("left", "cpu", (9, 7)).values()
    logits = []
    for model in pair("llama", "cpu"):
        with mode():
            mask = mask_for(model, ids, padding)
            hidden = torch.finfo(mask.dtype).min
            if edit == "view":
                mask[..., 4].fill_(hidden)
            elif edit == "item":
                mask[..., 4] = hidden
            logits.append(model(ids, attention_mask=mask).logits[padding.bool()])
    assert error(*logits) < BOUND
    assert has_masks(calls) == (edit is not None)


def renamed_window(size):
    return lambda batch, head, query, key: key > query - size


@pytest.mark.parametrize("factory", [renamed_window, lambda size, more: None, None])
def test_a_release_with_other_mask_functions(calls, monkeypatch, factory):
    monkeypatch.setattr(masking_utils, "sliding_window_overlay", factory)
    code = _patterns._code("sliding_window_overlay", 1, "sliding_window")
    monkeypatch.setattr(_patterns, "_WINDOW", code)
    monkeypatch.setattr(masking_utils, "sliding_window_overlay", renamed_window)
    assert forward_error(pair("mistral", "cpu"), **padded("left", "cpu")) < BOUND
    assert has_masks(calls)


class PlanOnDriver:
    """A plan that takes CPU tensors, and runs on copies of them that keep their strides."""

    def __init__(self, target, device, **spec):
        size = pagewarp.attention_workspace_size(device=target.device, **spec).preferred
        workspace = target.poisoned_bytes(size)
        self._target = target
        self._plan = pagewarp.AttentionPlan(device=target.device, workspace=workspace, **spec)
        self.take_status = self._plan.take_status

    def _put(self, arguments):
        return tree_map_only(torch.Tensor, self._target.put, arguments)

    def schedule(self, *index, **hints):
        self._index = self._put(index)
        self._plan.schedule(*self._index, **hints)

    def run(self, *tensors, **options):
        placed, placed_options = self._put((tensors, options))
        self._plan.run(*placed, **placed_options)
        options["out"].copy_(self._target.get(placed_options["out"]))


@pytest.mark.only("sim")
@pytest.mark.kernel_sets("hopper", "portable")
@pytest.mark.parametrize("side", ["left", "right"])
def test_kernels_take_the_views_of_a_cache(target, request, monkeypatch, side):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    poison_new_tensors(monkeypatch)
    monkeypatch.setattr(_batch, "AttentionPlan", functools.partial(PlanOnDriver, target))
    models, inputs = pair("gpt_oss", "cpu"), padded(side, "cpu", (140, 9, 1))
    assert generate_error(models, inputs, steps=3, cache_implementation="static") < BOUND


@pytest.mark.parametrize("inputs", [packed_inputs, lambda device: padded("left", device)])
def test_masks_made_during_a_capture(target, monkeypatch, inputs):
    for module in (_tracing, _mask, _steps):
        monkeypatch.setattr(module, "is_capturing", lambda device: True)
    assert forward_error(pair("gemma2", target.device), **inputs(target.device)) < BOUND


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generate_compiled_whole(target, request, family):
    config = transformers.CompileConfig(fullgraph=True)
    if not request.config.getoption("full"):
        if family == "gemma2":
            pytest.skip("needs --full")
        if target.device == "cpu":  # Inductor is slow to compile.
            config.backend, config.mode = "aot_eager", None
    config._compile_all_devices = True
    torch.compiler.reset()
    models, inputs = make_pair(config_of(family), target.device), padded("left", target.device)
    assert (
        generate_error(models, inputs, cache_implementation="static", compile_config=config) < BOUND
    )
    assert hasattr(models[0], "_compiled_call")


@pytest.mark.parametrize(("family", "whole"), [("llama", True), ("gemma2", False)])
def test_forward_compiled(family, whole):
    torch.compiler.reset()
    ours, exact = pair(family, "cpu")
    compiled = torch.compile(ours, backend="eager", fullgraph=whole)
    inputs = padded("left", "cpu") if whole else packed_inputs("cpu")
    assert forward_error((compiled, exact), **inputs) < BOUND


def test_real_model(request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    load = transformers.AutoModelForCausalLM.from_pretrained
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = load(name, dtype=torch.float16, attn_implementation="pagewarp")
    except OSError as failure:
        pytest.skip(f"{name} could not be downloaded: {failure}")
    prompts = ["The capital of France is", "One, two, three, four, five, six, seven,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    result = model.generate(
        **inputs, max_new_tokens=3, output_logits=True, return_dict_in_generate=True
    )
    answers = tokenizer.batch_decode(result.sequences[:, -3:])
    assert [answer.split()[0].strip(".,") for answer in answers] == ["Paris", "eight"]

    model.float().set_attn_implementation("eager")
    for row, length in enumerate(inputs.attention_mask.sum(1)):
        with torch.no_grad():
            expected = model(result.sequences[row : row + 1, -length - 3 : -1]).logits[0, -3:]
        assert error(torch.stack(result.logits)[:, row], expected) < BOUND
