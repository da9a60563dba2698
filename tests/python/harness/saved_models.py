"""Checkpoints with random weights, for the example engine. Importing this puts the engine and its
accuracy tool on the path."""

import json
import sys
from pathlib import Path

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

ROOT = Path(__file__).parents[3]
sys.path += [str(ROOT / "examples"), str(ROOT / "tools")]

# Neither width is a multiple of 128, so each row's last 4-bit group is short.
TINY = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "vocab_size": 264,
    "max_position_embeddings": 256,
    "initializer_range": 0.05,
    "bos_token_id": None,
    "eos_token_id": None,
}


def save_model(folder, settings=TINY, dtype=torch.bfloat16, **save_options):
    """transformers makes and writes it. Its norms and biases are drawn too, so that they count."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) / 4
    model.to(dtype).save_pretrained(folder, **save_options)
    return str(folder)


def save_tokenizer(folder, chat_template=None):
    """As in Llama 2: a character outside ASCII is a token for each of its bytes, and decoding
    drops the first space."""
    names = [f"<0x{byte:02X}>" if byte > 126 or byte < 32 else chr(byte) for byte in range(256)]
    vocabulary = {name.replace(" ", "▁"): index for index, name in enumerate([*names, "</s>"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=chat_template
    ).save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_prompts(lengths, vocabulary=TINY["vocab_size"]):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(vocabulary, (n,), generator=generator).tolist() for n in lengths]
