"""FlashInfer's benchmark flags, on the command line or in a list, and the cases they describe."""

import argparse
import random
import re
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import pagewarp
from pagewarp import _text_files
from pagewarp.bench._deepseek_cases import LATENT, ROPE, MlaCase
from pagewarp.bench._requests import Requests
from pagewarp.bench._shaped_case import MAX_KEYS, MAX_QUERY_TOKENS, ShapedCase

DECODE = "BatchDecodeWithPagedKVCacheWrapper"
PAGED = "BatchPrefillWithPagedKVCacheWrapper"
RAGGED = "BatchPrefillWithRaggedKVCacheWrapper"
MLA = "BatchMLAPagedAttentionWrapper"
_SHORT_NAMES = {DECODE: "decode", PAGED: "paged", RAGGED: "ragged", MLA: "mla"}
_BACKENDS = (
    *("pagewarp", "fa2", "fa2_tc", "fa3", "auto", "cudnn", "cudnn-native", "cutlass", "trtllm-gen"),
    *("trtllm-native", "trtllm-gen-native", "trtllm-fmha-v2", "cute-dsl", "prims-ts"),
)
_DTYPES = {
    "bfloat16": "bfloat16",
    "float16": "float16",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}
_MAX_LIST_MIB = 1
_MAX_LIST_CASES = 1000
_MAX_LIST_REQUESTS = 1 << 20
_MAX_LINE_LENGTH = 4096
_MAX_BATCH = 1 << 16
_MAX_ITERATIONS = 100_000
# All up to a "#" that starts a word outside quotes.
_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|\S|\s(?!#))*""")


def _integer(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[0-9]{1,20}", text) or not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer from {low} to {high}")
        return int(text)

    return parse


def _count(text: str, low: int = 1, high: int = MAX_KEYS) -> dict[str, Any]:
    return {"type": _integer(low, high), "metavar": "N", "help": text}


def _switch(text: str) -> dict[str, Any]:
    return {"action": "store_true", "help": text}


# By name: the default, and the keywords of `add_argument`.
_FLAGS: dict[str, tuple[Any, dict[str, Any]]] = {
    "routine": (None, {"metavar": "NAME", "help": ", ".join(_SHORT_NAMES)}),
    "batch_size": (None, _count("requests", high=_MAX_BATCH)),
    "s_qo": (1, _count("queries of a request")),
    "s_kv": (None, _count("keys of a request")),
    "num_qo_heads": (None, _count("query heads")),
    "num_kv_heads": (None, _count("KV heads")),
    "head_dim_qk": (None, _count("head size of queries and keys")),
    "head_dim_vo": (None, _count("head size of values (default: --head_dim_qk)")),
    "page_size": (0, _count("tokens in a page; needed by the paged routines", low=0)),
    "causal": (False, _switch("causal prefill")),
    "random_actual_seq_len": (False, _switch("draw each length from 1 to its maximum")),
    "spec_dec_mask": ("causal", {"choices": ("causal", "full"), "help": "for decode's --s_qo"}),
    "q_dtype": ("bfloat16", {"choices": tuple(_DTYPES), "help": "of the queries"}),
    "kv_dtype": ("bfloat16", {"choices": tuple(_DTYPES), "help": "of keys and values"}),
    "out_dtype": (None, {"choices": tuple(_DTYPES), "help": "default: 16-bit --q_dtype, or bf16"}),
    "backends": (
        ["fa2"],
        {"nargs": "+", "choices": _BACKENDS, "metavar": "NAME", "help": "FlashInfer's, as peers"},
    ),
    "num_iters": (30, _count("timed samples", high=_MAX_ITERATIONS)),
    "dry_run_iters": (5, _count("samples before those", low=0, high=_MAX_ITERATIONS)),
    "no_cuda_graph": (False, _switch("time eager calls")),
    "use_cuda_events": (False, _switch("always so on a GPU")),
    "use_cupti": (False, _switch("has no effect")),
    "enable_pdl": (False, _switch("passed to FlashInfer")),
    "autotune": (False, _switch("has no effect")),
    "autotune_cache": (None, {"metavar": "FILE", "help": "has no effect"}),
    "refcheck": (False, _switch("check each result against float64")),
    "allow_output_mismatch": (False, _switch("time a result that fails --refcheck too")),
    "random_seed": (42, _count("of lengths and data", low=0, high=2**63 - 1)),
    "verbose": (0, {"action": "count", "help": "print each case; twice, its lengths too"}),
    "case_tag": (None, {"metavar": "TEXT", "help": "a label for the case"}),
    "generate_repro_command": (False, _switch("print a command that repeats the case")),
    "head_dim_ckv": (None, _count("for MLA: latent channels")),
    "head_dim_kpe": (None, _count("for MLA: rotary channels", low=0)),
    "mla_cute_dsl_impl": (None, {"metavar": "NAME", "help": "has no effect"}),
    "mla_is_var_seq": (
        None,
        {"nargs": "?", "const": "true", "metavar": "WORD", "help": "has no effect"},
    ),
}
_LETTERS = {"routine": ["-R"], "num_iters": ["-n"], "dry_run_iters": ["-d"], "verbose": ["-v"]}
_REQUIRED = ("batch_size", "s_kv", "num_qo_heads", "num_kv_heads", "head_dim_qk")
_REQUIRED_BY_MLA = ("batch_size", "s_kv", "num_qo_heads", "page_size", "head_dim_ckv")
_ONLY_FOR_MLA = ("head_dim_ckv", "head_dim_kpe", "mla_cute_dsl_impl", "mla_is_var_seq")
_MLA_SCALE = 192**-0.5


@dataclass(frozen=True)
class Routine:
    """One case, and how to measure it."""

    case: ShapedCase | MlaCase
    flags: argparse.Namespace  # With every default filled in.
    command: str
    notices: tuple[str, ...]

    @property
    def requests(self) -> Requests:
        return self.case.batch if isinstance(self.case, MlaCase) else self.case.requests

    def flops(self) -> int:
        """As FlashInfer counts them, which but for MLA leaves out half of a causal diagonal."""
        case = self.case
        if isinstance(case, MlaCase):
            return case.flops()
        pairs = sum(q * (2 * k - q) if case.causal else 2 * q * k for q, k in case.requests)
        return pairs * case.query_heads * (case.head_dim + (case.value_dim or case.head_dim))


class _LineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """A flag that is not given stays out of the result, so that `given` can tell."""
    group = parser.add_argument_group("FlashInfer's flags")
    for name, (default, keywords) in _FLAGS.items():
        shown = " ".join(default) if isinstance(default, list) else default
        text = keywords["help"] + (f" (default: {shown})" if default else "")
        own: dict[str, Any] = keywords | {"help": text, "default": argparse.SUPPRESS}
        group.add_argument(f"--{name}", *_LETTERS.get(name, []), **own)


def given(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name, value in vars(args).items() if name in _FLAGS}


def read_testlist(path: Path, shared: dict[str, Any]) -> list[Routine]:
    """One case for each line. A line's own flags override the `shared` ones."""
    parser = _LineParser(add_help=False, allow_abbrev=False)
    add_arguments(parser)
    lines = _text_files.read_lines("--testlist", path, _MAX_LIST_MIB, _MAX_LINE_LENGTH)
    if not 1 <= len(lines) <= _MAX_LIST_CASES:
        raise ValueError(
            f"--testlist {path} has {len(lines)} cases; it must have from 1 to {_MAX_LIST_CASES}"
        )
    routines, requests = [], 0
    for number, line in lines:
        try:
            words = shlex.split(re.sub(r"\s", " ", _BEFORE_COMMENT.findall(line)[0]))
            own, unknown = parser.parse_known_args(words)
            if unknown:
                raise ValueError(f"unrecognized arguments: {shlex.join(unknown)}")
            routines.append(routine_of(shared | given(own), f"{number}:"))
        except ValueError as error:
            raise _text_files.refusal("--testlist", path, error, number) from None
        if (requests := requests + routines[-1].flags.batch_size) > _MAX_LIST_REQUESTS:
            reason = f"the batches so far have over the limit of {_MAX_LIST_REQUESTS} requests"
            raise _text_files.refusal("--testlist", path, reason, number)
    return routines


def routine_of(chosen: dict[str, Any], prefix: str = "") -> Routine:
    """Raises ValueError unless the library takes the case. `prefix` starts its name."""
    flags = argparse.Namespace(**{name: row[0] for name, row in _FLAGS.items()} | chosen)
    _check_routine(flags)
    flags.head_dim_vo = flags.head_dim_vo or flags.head_dim_qk
    flags.out_dtype = flags.out_dtype or ("bfloat16" if "fp8" in flags.q_dtype else flags.q_dtype)
    if flags.routine == DECODE:
        flags.causal = flags.s_qo > 1 and flags.spec_dec_mask == "causal"
    if flags.routine == RAGGED:
        flags.page_size = 0
    flags.causal |= flags.routine == MLA
    _check_sizes(flags)
    shape = f"{_SHORT_NAMES[flags.routine]}-{flags.batch_size}x{flags.s_qo}x{flags.s_kv}"
    make = _mla_case if flags.routine == MLA else _attention_case
    case = make(prefix + (flags.case_tag or shape), flags)
    measure = (
        pagewarp.mla_workspace_size if flags.routine == MLA else pagewarp.attention_workspace_size
    )
    try:
        measure(**case.spec(), device="cpu")
    except (ValueError, TypeError) as error:
        raise ValueError(str(error).partition(".workspace_size: ")[2]) from None
    return Routine(case, flags, shlex.join(_words(chosen)), tuple(_notices(chosen, flags)))


def _attention_case(name: str, flags: argparse.Namespace) -> ShapedCase:
    return ShapedCase(
        name,
        _requests(flags),
        query_heads=flags.num_qo_heads,
        kv_heads=flags.num_kv_heads,
        head_dim=flags.head_dim_qk,
        value_dim=None if flags.head_dim_vo == flags.head_dim_qk else flags.head_dim_vo,
        dtype=_DTYPES[flags.q_dtype],
        kv_dtype=_DTYPES[flags.kv_dtype],
        out_dtype=_DTYPES[flags.out_dtype],
        page_size=flags.page_size or None,
        causal=flags.causal,
        heads_first=flags.routine != RAGGED,
        seed=flags.random_seed,
    )


def _mla_case(name: str, flags: argparse.Namespace) -> MlaCase:
    dtype = flags.out_dtype
    rules = {
        "head_dim_ckv": (LATENT,),
        "head_dim_kpe": (ROPE, 0),
        "out_dtype": ("bfloat16", "float16"),
        "q_dtype": (dtype, "fp8_e4m3"),
        "kv_dtype": (dtype, "fp8_e4m3"),
    }
    for flag, allowed in rules.items():
        if (value := getattr(flags, flag)) not in allowed:
            rule = " or ".join(map(str, allowed))
            found = "missing" if value is None else value
            raise ValueError(f"--{flag} is {found}; for this case of MLA it must be {rule}")
    return MlaCase(
        name,
        *(flags.batch_size, flags.s_qo, flags.s_kv),
        heads=flags.num_qo_heads,
        page_size=flags.page_size,
        fp8=flags.kv_dtype != dtype,
        dtype=dtype,
        fp8_queries=flags.q_dtype != dtype,
        rope=flags.head_dim_kpe > 0,
        scale=_MLA_SCALE,
        lengths=_requests(flags),
        seed=flags.random_seed,
    )


def _check_routine(flags: argparse.Namespace) -> None:
    if flags.routine not in _SHORT_NAMES:
        problem = "missing" if flags.routine is None else repr(flags.routine)
        raise ValueError(f"--routine is {problem}; it must be one of {', '.join(_SHORT_NAMES)}")
    if not (flags.case_tag or "").isprintable():
        raise ValueError(f"--case_tag is {flags.case_tag!r}; it must be printable")
    for name in _ONLY_FOR_MLA:
        if flags.routine != MLA and getattr(flags, name) is not None:
            raise ValueError(f"--{name} is only for {MLA}")
    needed = {RAGGED: _REQUIRED, MLA: _REQUIRED_BY_MLA}.get(
        flags.routine, (*_REQUIRED, "page_size")
    )
    if missing := [f"--{name}" for name in needed if not getattr(flags, name)]:
        raise ValueError(f"{flags.routine} needs {', '.join(missing)}")


def _check_sizes(flags: argparse.Namespace) -> None:
    for name, limit in (("s_qo", MAX_QUERY_TOKENS), ("s_kv", MAX_KEYS)):
        if (total := flags.batch_size * getattr(flags, name)) > limit:
            raise ValueError(f"--batch_size times --{name} is {total}; the limit is {limit}")
    if flags.causal and flags.s_qo > flags.s_kv:
        raise ValueError(f"--s_qo is {flags.s_qo}; if causal, it must be at most --s_kv")


def _requests(flags: argparse.Namespace) -> Requests:
    if not flags.random_actual_seq_len:
        return ((flags.s_qo, flags.s_kv),) * int(flags.batch_size)
    generator, decodes = random.Random(flags.random_seed), flags.routine in (DECODE, MLA)

    def draw() -> tuple[int, int]:
        queries = flags.s_qo if decodes else generator.randint(1, flags.s_qo)
        if not decodes and flags.s_qo == flags.s_kv:
            return queries, queries
        return queries, max(generator.randint(1, flags.s_kv), queries)

    return tuple(draw() for _ in range(flags.batch_size))


def _words(chosen: dict[str, Any]) -> Iterator[str]:
    yield from ("pagewarp", "bench")
    for name, value in chosen.items():
        if name == "verbose":
            yield "-" + "v" * value
        elif isinstance(value, str) and value.startswith("-"):
            yield f"--{name}={value}"
        else:
            yield f"--{name}"
            if value is not True:
                yield from value if isinstance(value, list) else [str(value)]


def _notices(chosen: dict[str, Any], flags: argparse.Namespace) -> Iterator[str]:
    """For each flag that was given but cannot act as it does in FlashInfer's benchmark."""
    decode = flags.routine == DECODE
    reasons = {
        "use_cupti": "a GPU is timed with CUDA events",
        "autotune": "nothing is tuned",
        "autotune_cache": "nothing is tuned",
        "mla_cute_dsl_impl": "that back end is not timed here",
        "mla_is_var_seq": "lengths may always differ",
        **dict.fromkeys(
            ("head_dim_qk", "head_dim_vo"),
            flags.routine == MLA and "MLA has --head_dim_ckv and --head_dim_kpe",
        ),
        "enable_pdl": "pagewarp chooses how to launch, so it reaches only FlashInfer's rows",
        "causal": decode and "decode follows --spec_dec_mask",
        "spec_dec_mask": not (decode and flags.s_qo > 1) and "it is for decode with --s_qo over 1",
        "page_size": flags.routine == RAGGED and "ragged keys have no pages",
        "allow_output_mismatch": not flags.refcheck and "nothing is checked without --refcheck",
    }
    for name, reason in reasons.items():
        if reason and chosen.get(name):
            yield f"--{name} has no effect: {reason}"
