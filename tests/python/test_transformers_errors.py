"""What pagewarp cannot compute for transformers is refused."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from harness.tiny_models import config_of, make_pair, padded, pair, tokens  # noqa: E402

IDS = tokens(2, 5, "cpu")


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def test_dropout():
    model, _ = make_pair(config_of("llama", attention_dropout=0.25), "cpu")
    with torch.no_grad(), pytest.raises(ValueError, match=r"dropout is 0\.25; it must be 0"):
        model.train()(IDS)


def test_gradient_in_training():
    model, _ = make_pair(config_of("llama"), "cpu")
    with pytest.raises(RuntimeError, match="a gradient is needed"):
        model.train()(IDS)


@pytest.mark.parametrize("learning", ["q_proj", "k_proj", "v_proj", "sinks"])
def test_gradient_in_evaluation_fails_only_if_it_is_taken(learning):
    model, _ = make_pair(config_of("gpt_oss", num_hidden_layers=1, layer_types=None), "cpu")
    for name, weight in model.named_parameters():
        weight.requires_grad_(learning in name)
    logits = model(IDS).logits
    with torch.no_grad():
        assert torch.equal(logits, model(IDS).logits)
    with pytest.raises(RuntimeError, match="a gradient is needed"):
        logits.sum().backward()


def test_attention_weights_from_generate():
    model, _ = pair("llama", "cpu")
    with pytest.raises(ValueError, match="output_attentions is set"):
        model.generate(IDS, max_new_tokens=1, output_attentions=True, return_dict_in_generate=True)


def test_float32():
    model, _ = make_pair(config_of("llama"), "cpu", torch.float32)
    for call in (lambda: model(IDS), model.init_continuous_batching):
        with pytest.raises(TypeError, match=r"computes in torch\.float32; it must be"):
            call()


@pytest.mark.parametrize("size", [20, 264])
def test_head_size(size):
    model, _ = make_pair(config_of("llama", head_dim=size), "cpu")
    with pytest.raises(ValueError, match=f"head_dim is {size}; it must be"):
        model(IDS)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"output_attentions": True}, ValueError, "output_attentions is set"),
        ({"position_bias": torch.zeros(1)}, ValueError, "position_bias is given"),
        ({"indices": torch.zeros(1)}, ValueError, "indices is given"),
        ({"attention_mask": torch.full((2, 1, 5, 5), -0.5)}, ValueError, "adds a bias"),
        ({"attention_mask": torch.ones(2, 1, 5, 5)}, ValueError, "adds a bias"),
        ({"attention_mask": torch.ones(2, 1, 5, 5).long()}, TypeError, "must be bool or float"),
        ({"attention_mask": torch.zeros(2, 4, 5, 5)}, ValueError, "all heads share it"),
        ({"attention_mask": torch.zeros(2, 1, 5, 6)}, ValueError, "queries=5, keys=5"),
        ({"cu_seq_lens_q": ints(0, 10)}, ValueError, "cu_seq_lens_k must be a tensor"),
        ({"cu_seq_lens_q": ints(0, 11), "cu_seq_lens_k": ints(0, 10)}, ValueError, "10 queries"),
        ({"cu_seq_lens_q": ints(0, 10), "cu_seq_lens_k": ints(0, 11)}, ValueError, "10 keys"),
    ],
)
def test_arguments(options, kind, message):
    model, _ = pair("llama", "cpu")
    with pytest.raises(kind, match=message):
        model(IDS, **options)


def test_cu_seq_lens_with_padding():
    model, _ = pair("llama", "cpu")
    ends = ints(0, 3, 6)
    with pytest.raises(ValueError, match="cu_seq_lens_q is given with padding"):
        model(**padded("left", "cpu", (2, 3)), cu_seq_lens_q=ends, cu_seq_lens_k=ends)
