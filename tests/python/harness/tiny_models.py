"""Small transformers models, each as a pair: on pagewarp in 16 bits, and eager in float32."""

import copy
import functools

import torch
import transformers

import pagewarp.transformers  # noqa: F401

VOCABULARY = 96
WINDOW = 6
# The largest error of a row of logits, relative to its size. Rounding the rest of the model to
# float16 accounts for nearly all of it.
BOUND = 0.02

_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}
_WINDOWED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_CONFIGS = {
    "llama": _SIZES,
    "qwen3": _SIZES,
    "gemma2": _SIZES | _WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 25},
    # Every token takes both experts, so rounding cannot change its route.
    "gpt_oss": _SIZES | _WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "mistral": _SIZES | {"sliding_window": WINDOW},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 128, "n_layer": 2, "n_head": 2},
    "bloom": {"vocab_size": VOCABULARY, "hidden_size": 64, "n_layer": 2, "n_head": 2},
}
FAMILIES = ("llama", "qwen3", "gemma2", "gpt_oss")


def _sharpen(model):
    """The usual small weights make attention almost uniform, which would hide most mistakes."""
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.uniform_(0, 4)
        elif weight.ndim > 1:
            weight.normal_(std=1 / 8)


@torch.no_grad()
def make_pair(config, device, dtype=torch.float16, auto=transformers.AutoModelForCausalLM):
    def make(attention):
        options = {"experts_implementation": "batched_mm"} if config.model_type == "gpt_oss" else {}
        return auto.from_config(copy.deepcopy(config), attn_implementation=attention, **options)

    torch.manual_seed(0)
    ours, exact = make("pagewarp"), make("eager")
    _sharpen(ours)
    for weight in ours.parameters():  # Buffers such as RoPE's frequencies stay in float32.
        weight.data = weight.data.to(dtype)
    exact.load_state_dict(ours.state_dict())
    return ours.to(device).eval(), exact.to(device).eval()


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **_CONFIGS[family] | changes)


@functools.cache
def pair(family, device):
    """Shared by all tests, so they must not change it."""
    return make_pair(config_of(family), device)


def tokens(rows, length, device, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY, (rows, length), generator=generator).to(device)


def padded(side, device, lengths=(21, 9, 1, 18)):
    """Inputs whose rows have these lengths."""
    real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    mask = (real.flip(1) if side == "left" else real).long().to(device)
    return {"input_ids": tokens(*mask.shape, device) * mask, "attention_mask": mask}


def poison_new_tensors(monkeypatch):
    def new_empty(tensor, *args, **kwargs):
        new = torch._C.TensorBase.new_empty(tensor, *args, **kwargs)
        return new.fill_(torch.nan) if new.is_floating_point() else new

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


def error(actual, expected):
    assert actual.shape == expected.shape
    assert actual.isfinite().all()
    return ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


@torch.no_grad()
def forward_error(models, **inputs):
    """Over the real tokens. Those of padding need only be finite."""
    actual, expected = (model(**inputs)[0] for model in models)
    assert actual.isfinite().all()
    mask = inputs.get("attention_mask")
    real = mask.bool() if mask is not None and mask.ndim == 2 else ...
    return error(actual[real], expected[real])


def _scripted(input_ids, scores):
    """Takes the choice of tokens from the models, so that rounding cannot part their ways."""
    generator = torch.Generator().manual_seed(input_ids.shape[1])
    return torch.rand(scores.shape, generator=generator).to(scores.device)


def generate_error(models, inputs, steps=8, **options):
    options = {"max_new_tokens": steps, "logits_processor": [_scripted]} | options
    options |= inputs | {"output_logits": True, "return_dict_in_generate": True}
    ours, exact = models
    actual = ours.generate(**options, disable_compile="compile_config" not in options)
    for name in ("compile_config", "cache_implementation"):
        options.pop(name, None)
    expected = exact.generate(**options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert len(actual.logits) == steps
    actual, expected = torch.stack(actual.logits), torch.stack(expected.logits)
    assert actual.isfinite().all()
    first = 0 if inputs["attention_mask"][:, -1].all() else 1  # Else padding gives the first.
    return error(actual[first:], expected[first:])
