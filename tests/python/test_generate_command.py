"""examples/generate.py as its user meets it: output, refusals and the benchmark."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from harness.saved_models import ROOT, TINY, edit_json, save_model, save_tokenizer

# isort: split
import generate
import huggingface_hub
from engine import EngineError, benchmark
from engine.checkpoint import INDEX, SINGLE, Checkpoint
from engine.scheduler import Request
from engine.text import Printer, TextStream, Tokenizer
from huggingface_hub import errors
from safetensors.torch import load_file, save_file

import pagewarp

pytestmark = pytest.mark.kernel_sets("hopper")
END = 256


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    save_model(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


def edit_tensors(folder, changes):
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / SINGLE).items()
    } | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / SINGLE)


def make_it_say(folder, text):
    """With layers that add nothing, each token of `text` leads to the next, and the last to END."""
    tokens = [*text.encode(), END]
    embeddings, head = torch.zeros(2, TINY["vocab_size"], TINY["hidden_size"])
    for axis, token in enumerate(tokens[:-1]):
        embeddings[token, axis] = head[tokens[axis + 1], axis] = 4
    stored = load_file(folder / SINGLE)
    silent = {n: torch.zeros_like(t) for n, t in stored.items() if "o_proj" in n or "down" in n}
    edit_tensors(folder, silent | {"model.embed_tokens.weight": embeddings, "lm_head.weight": head})


def command(folder, *flags, prompts=("hello",), device="cpu"):
    arguments = ["--model", folder, "--device", device, "--max-tokens", 20, *flags]
    return [*map(str, arguments), *(f"--prompt={prompt}" for prompt in prompts)]


def refusal(capsys, *arguments, **options):
    capsys.readouterr()
    assert generate.main(command(*arguments, **options)) == 2
    out, err = capsys.readouterr()
    assert not out
    return err


def test_as_a_program(folder):
    make_it_say(folder, "ab cé🙂d")
    arguments = [sys.executable, ROOT / "examples" / "generate.py", *command(folder, prompts=["a"])]
    child = subprocess.run(arguments, capture_output=True, check=True, encoding="utf-8")
    assert child.stdout == "b cé🙂d\n"
    assert "11 new tokens in" in child.stderr


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("flags", [
    "", "--cache-tokens 32 --step-tokens 2", "--weights fp8 --cache fp8", "--weights int4",
])  # fmt: skip
def test_answers_come_whole_and_in_order(target, folder, capsys, flags):
    make_it_say(folder, "ab cé🙂d")
    device, prompts = torch.device(target.device).type, ["a", "d", "b", "ab cé"]
    assert generate.main(command(folder, *flags.split(), prompts=prompts, device=device)) == 0
    expected = "[1] a\nb cé🙂d\n\n[2] d\n\n\n[3] b\n cé🙂d\n\n[4] ab cé\n🙂d\n"
    assert capsys.readouterr().out == expected


def test_token_limit_in_the_middle_of_a_character(folder, capsys):
    make_it_say(folder, "aé🙂")
    assert generate.main(command(folder, "--max-tokens", 4, prompts=["a"])) == 0
    out, err = capsys.readouterr()
    assert out == "é\n"
    assert "1 of 1 answers reached --max-tokens" in err


def test_stop_tokens_of_the_generation_config(folder, capsys):
    make_it_say(folder, "abcd")
    edit_json(folder / "generation_config.json", eos_token_id=[7, ord("d")])
    assert generate.main(command(folder, prompts=["a"])) == 0
    assert capsys.readouterr().out == "bc\n"


def test_a_stored_head_counts_even_if_the_settings_tie_it(folder, capsys):
    make_it_say(folder, "abcd")
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert generate.main(command(folder, prompts=["a"])) == 0
    assert capsys.readouterr().out == "bcd\n"
    edit_tensors(folder, {"lm_head.weight": torch.ones(2, 2)})
    assert "lm_head.weight has shape (2, 2)" in refusal(capsys, folder)


def test_sampling_flags(folder, capsys):
    edit_json(folder / "config.json", dtype="float16")  # In bfloat16, some logits tie.

    def text(*flags):
        assert generate.main(command(folder, *flags)) == 0
        return capsys.readouterr().out

    greedy = text("--temperature", 0)
    assert greedy == text("--top-k", 1) == text("--top-p", 0) == text("--min-p", 1)
    assert greedy != text("--seed", 1) == text("--seed", 1) != text("--seed", 2)


def test_text_is_streamed_as_soon_as_it_is_whole(original, capsys):
    tokenizer = Tokenizer(str(original), 264)
    stream = TextStream(tokenizer, tokenizer.encode("é"))
    tokens = [*" 日🙂".encode(), END, *b" x"]
    assert list(map(stream.add, tokens)) == [" ", "", "", "日", "", "", "", "🙂", "", " ", "x"]

    first, second = Request([97], 2), Request([98], 3)
    printer, printed = Printer(tokenizer, ["a", "b"], [first, second]), []
    for request, letter in zip([first, second] * 2 + [second], b"12345", strict=True):
        request.output.append(letter)
        printer.add(request, letter)
        printed.append(capsys.readouterr().out)
    assert printed == ["[1] a\n1", "", "3\n\n[2] b\n2", "4", "5\n"]


def test_chat_template_unless_raw(folder):
    save_tokenizer(folder, "<{{ messages[0].content }}>{{ ':' if add_generation_prompt }}")
    tokenizer = Tokenizer(str(folder), 264)
    assert bytes(tokenizer.encode("hi")) == b"<hi>:"
    assert bytes(tokenizer.encode("hi", raw=True)) == b"hi"


def test_a_chat_template_that_fails(folder, capsys):
    save_tokenizer(folder, "{{ raise_exception('no system turn') }}")
    assert "the chat template fails (no system turn); try --raw" in refusal(capsys, folder)


@pytest.mark.parametrize(("changes", "reason"), [
    ({"model_type": "gpt2"}, "model_type is gpt2; the engine runs only llama, mistral"),
    ({"architectures": ["LlamaForSequenceClassification"]}, "runs only LlamaForCausalLM"),
    ({"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}, "the RoPE type is yarn"),
    ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "the RoPE type is dynamic"),
    ({"rope_parameters": {"rope_type": "llama3"}}, "config.json is not valid"),
    ({"rope_parameters": {"rope_type": "linear", "factor": -1.0}}, "scale is -1"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
    ({"hidden_act": "relu"}, "hidden_act is relu"),
    ({"quantization_config": {"quant_method": "gptq"}}, "already quantised"),
    ({"model_type": "qwen2", "architectures": [], "use_sliding_window": True}, "use_sliding"),
    ({"model_type": "mistral", "architectures": [],
      "layer_types": ["full_attention", "sliding_attention"]}, "layer_types is full_attention"),
    ({"is_causal": False}, "is_causal is False"),
    ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
    ({"hidden_size": "wide"}, "config.json is not valid"),
    ({"head_dim": 100}, "head_dim is 100"),
    ({"num_key_value_heads": 2}, "kv_heads"),
    ({"intermediate_size": 328}, "a width of 328; fp8 weights need multiples of 16"),
    ({"max_position_embeddings": 24}, "prompt 1 is refused: its 5 tokens and up to 20 new ones"),
    ({"vocab_size": 100}, "prompt 1 is refused: it has the token 111"),
])  # fmt: skip
def test_refusals_that_need_no_weights(folder, capsys, changes, reason):
    (folder / SINGLE).unlink()
    edit_json(folder / "config.json", **changes)
    assert reason in refusal(capsys, folder, "--weights", "fp8")


@pytest.mark.parametrize(("prompt", "reason"), [
    ("x" * 13, "its 13 tokens and up to 20 new ones can never fit the whole cache, which holds 32"),
    ("", "it has no tokens"),
    ("\udcff", "it is not valid UTF-8"),
], ids=["long", "empty", "bytes"])  # fmt: skip
def test_refused_prompts(folder, capsys, prompt, reason):
    (folder / SINGLE).unlink()
    message = refusal(capsys, folder, "--cache-tokens", 32, prompts=["x" * 12, prompt])
    assert message == f"generate.py: prompt 2 is refused: {reason}\n"


@pytest.mark.parametrize(("tensor", "reason"), [
    (None, "the tensor model.norm.weight is missing"),
    (torch.ones(191), "model.norm.weight has shape (191,); config.json makes it (192,)"),
    (torch.ones(192, dtype=torch.int8), "model.norm.weight is torch.int8"),
    (torch.full((192,), torch.nan), "logits are not finite"),
])  # fmt: skip
def test_refused_tensors(folder, capsys, tensor, reason):
    edit_tensors(folder, {"model.norm.weight": tensor})
    assert reason in refusal(capsys, folder)


@pytest.mark.parametrize(("files", "content", "reason"), [
    ("config.json", None, "has no config.json"),
    ("config.json", "{", "cannot be read as JSON"),
    ("config.json", "[]", "must hold a JSON object"),
    ("tokenizer*", None, "tokenizer"),
    (SINGLE, None, f"has neither {SINGLE} nor {INDEX}"),
    (SINGLE, "version https://git-lfs", f"{SINGLE} cannot be read"),
])  # fmt: skip
def test_refused_files(folder, capsys, files, content, reason):
    for path in list(folder.glob(files)):
        path.unlink() if content is None else path.write_text(content)
    assert reason in refusal(capsys, folder)


def test_missing_shards(tmp_path):
    name = save_model(tmp_path, max_shard_size="300KB")
    shard = max(tmp_path.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(EngineError, match=f"has no {shard.name}"):
        Checkpoint(name).open_weights()
    edit_json(tmp_path / "config.json", num_hidden_layers=3)
    with pytest.raises(EngineError, match=rf"model\.layers\.2\..* is missing from {INDEX}"):
        Checkpoint(name).open_weights()
    edit_json(tmp_path / INDEX, weight_map=None)
    with pytest.raises(EngineError, match=f"is missing from {INDEX}"):
        Checkpoint(name).open_weights()


@pytest.mark.parametrize(("error", "reason"), [
    (errors.RepositoryNotFoundError("", response=MagicMock()), "is neither a folder nor a model"),
    (errors.HFValidationError(), "is neither a folder nor a model"),
    (errors.GatedRepoError("", response=MagicMock()), "is gated"),
    (errors.LocalEntryNotFoundError(""), "the hub cannot be reached"),
    (errors.EntryNotFoundError(""), "has no config.json"),
    (OSError("No space left"), "cannot be downloaded: No space left"),
])  # fmt: skip
def test_failures_of_a_mock_hub(monkeypatch, capsys, error, reason):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", MagicMock(side_effect=error))
    assert reason in refusal(capsys, "some/model")


@pytest.mark.parametrize("flags", [
    "--max-tokens 0", "--temperature nan", "--top-p 1.5", "--seed -1", "--max-batch x",
    "--step-tokens 0", "--weights int3",
])  # fmt: skip
def test_refused_flags(original, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        generate.main(command(original, *flags.split()))
    assert flags.split()[0] in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("flags", ["--prompt x", "--weights fp8", "--cache fp8", "--max-batch 8"])
def test_benchmark_refuses_flags_that_it_would_ignore(tmp_path, capsys, flags):
    with pytest.raises(SystemExit, match="2"):
        generate.main(["--benchmark", str(tmp_path / "rows.json"), *flags.split()])
    assert f"takes no {flags.split()[0]}" in capsys.readouterr().err


def test_default_cache_is_bounded_but_fits_the_longest_request():
    def pages(*lengths):
        return generate.cache_pages([Request([0] * (n - 1), 1) for n in lengths], None)

    assert (pages(17, 16), pages(*[16000] * 3), pages(48000, 16)) == (3, 2048, 3000)


@pytest.mark.only("cpu", "gpu")
def test_benchmark(target, folder, tmp_path):
    path, device = tmp_path / "rows.json", torch.device(target.device).type
    assert (
        generate.main(["--model", str(folder), "--benchmark", str(path), "--device", device]) == 0
    )
    rows = json.loads(path.read_text())
    cases = ("tiny-b1", "tiny-b64", "tiny-w4-b1")
    assert [(row["case"], row["impl"]) for row in rows] == [
        ("calibration-read", "torch"),
        ("calibration-gemm", "torch"),
        *((case, impl) for case in cases for impl in ("pagewarp", "products-alone")),
    ]
    assert all(row["us"] > 0 and row["error"] < 0.03 for row in rows)


@pytest.mark.parametrize("fault", ["attention", "rope", "sampler"])
def test_benchmark_fails_a_wrong_step(original, monkeypatch, fault):
    run, apply_rope, sample = pagewarp.AttentionPlan.run, pagewarp.apply_rope, pagewarp.sample
    owner, name, wrong = {
        "attention": (
            pagewarp.AttentionPlan,
            "run",
            lambda *a, **k: run(*a, **k | {"window_left": 1007}),  # It misses one page.
        ),
        "rope": (pagewarp, "apply_rope", lambda *a, **k: apply_rope(*a, **k | {"rope": None})),
        "sampler": (pagewarp, "sample", lambda logits, **k: sample(-logits, **k)),
    }[fault]
    monkeypatch.setattr(owner, name, wrong)
    monkeypatch.setattr(benchmark, "CASES", {"b2": ("16bit", 2)})
    config = replace(Checkpoint(str(original)).config, rope=pagewarp.Rope(5e5), context=1024)
    ours, products = benchmark.time_cases("tiny", config, "cpu")
    assert ours.failure.startswith("WrongResultError")
    assert products.failure is None


def test_benchmark_of_the_whole_model_needs_a_gpu(tmp_path, capsys):
    assert generate.main(["--benchmark", str(tmp_path / "rows.json"), "--device", "cpu"]) == 2
    assert "only on a GPU" in capsys.readouterr().err
