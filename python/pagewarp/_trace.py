"""Reads the file that PAGEWARP_TRACE makes the library write. docs/trace.md has its format."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from pagewarp import _compile, _text_files
from pagewarp import _deepseek_kernels as deepseek
from pagewarp._variant import Variant

VERSION = 2
MAX_MIB = 64
MAX_CALLS = 1 << 16
_MAX_ITEMS = 16
_MAX_LINE_LENGTH = 1 << 20  # A variant's source may have 64 KiB, and each byte may be escaped.


class Call(NamedTuple):
    line: int
    fields: dict[str, Any]


class _Rule(NamedTuple):
    holds: Callable[[Any], bool]
    text: str


class _OrNull(NamedTuple):
    schema: object


def _one_of(*names: str) -> _Rule:
    return _Rule(lambda value: value in names, f"one of {', '.join(names)}")


def _integer(low: int, high: int, step: int = 1) -> _Rule:
    kind = "an integer" if step == 1 else f"a multiple of {step}"
    return _Rule(
        lambda value: type(value) is int and low <= value <= high and value % step == 0,
        f"{kind} from {low} to {high}",
    )


_FLAG = _Rule(lambda value: isinstance(value, bool), "true or false")
_TEXT = _Rule(
    lambda value: isinstance(value, str) and not re.search("[\0\ud800-\udfff]", value),
    "a string without NUL or half of a surrogate pair",
)
_CAP = _Rule(lambda value: type(value) in (int, float) and 0 < value < 1e39, "a positive number")
_COUNT = _integer(0, 2**63 - 1)
_SIZE = _integer(1, 2**31 - 1)
_DIM = _integer(8, 1024, step=8)
_HALF, _FP8 = ("bfloat16", "float16"), ("float8_e4m3fn", "float8_e5m2")
_INPUT, _OUTPUT = _one_of(*_HALF, *_FP8), _one_of(*_HALF, *_FP8, "float32")
_LAYOUT = _one_of("NHD", "HND")
_FORM = _one_of("single", "ragged", "page_lists", "block_table")

_SPEC = {
    "dtype": _INPUT,
    "kv_dtype": _INPUT,
    "out_dtype": _OUTPUT,
    **dict.fromkeys(("query_heads", "kv_heads", "head_dim", "value_dim"), _SIZE),
    **dict.fromkeys(("max_requests", "max_query_tokens", "max_query_len"), _SIZE),
    "page_size": _OrNull(_SIZE),
    "batch_invariant": _FLAG,
}
_VARIANT = {
    "source": _TEXT,
    "softmax": _FLAG,
    "parameters": [{"name": _TEXT, "dtype": _TEXT, "is_tensor": _FLAG}],
}
_BATCH = {"form": _FORM, "requests": _integer(0, 2**20), "page_entries": _COUNT}
_RUN = {
    "spec": _SPEC,
    "features": [_one_of(*_compile.FEATURES)],
    "variant": _OrNull(_VARIANT),
    "batches": [_BATCH],
    "tokens": _COUNT,
    "kv_rows": _COUNT,
    "layout": _LAYOUT,
    "window_left": _OrNull(_integer(0, 2**31 - 1)),
    "soft_cap": _OrNull(_CAP),
    **dict.fromkeys(("causal", "sinks", "positions", "lse"), _FLAG),
}
_MLA_ROWS = {
    "dtype": _one_of(*_HALF),
    "cache": _one_of(*deepseek.CACHE_FORMATS),
    "page_size": _SIZE,
    "rope": _FLAG,
    "tokens": _integer(0, 2**31 - 1),
}
_MLA_RUN = _MLA_ROWS | {"heads": _integer(1, 256), "kv_rows": _COUNT, "sinks": _FLAG, "lse": _FLAG}
_SCORES = _one_of(*deepseek.SCORE_DTYPES)
_INDEXER_PAGE = _Rule(lambda value: type(value) is int and value in (32, 64, 128), "32, 64 or 128")
_INDEXER = {
    "fp4": _FLAG,
    "heads": _integer(32, 64, step=32),
    "request_tokens": _OrNull(_integer(1, 8)),
    "page_size": _OrNull(_INDEXER_PAGE),
    "tokens": _SIZE,
    "max_keys": _COUNT,
    "kv_rows": _COUNT,
}
_SCHEMAS: dict[str, dict[str, Any]] = {
    "attention": _RUN | {"levels": _integer(1, 1)},
    "cascade": _RUN | {"levels": _integer(2, 8)},
    "merge_states": {
        "dtype": _one_of(*_HALF, "float32"),
        "out_dtype": _OUTPUT,
        "states": _integer(2, 8),
        "dim": _DIM,
        "tokens": _SIZE,
        "heads": _SIZE,
    },
    "append_kv": {
        "dtype": _INPUT,
        "kv_dtype": _INPUT,
        "head_dim": _DIM,
        "value_dim": _DIM,
        "compute_scales": _FLAG,
        "tokens": _SIZE,
        "kv_heads": _SIZE,
        "layout": _LAYOUT,
        "page_size": _OrNull(_SIZE),
    },
    "mla": _MLA_RUN
    | dict.fromkeys(("max_requests", "max_query_tokens", "max_query_len"), _SIZE)
    | {"causal": _FLAG, "batch": _BATCH},
    "sparse_mla": _MLA_RUN | {"slots": _COUNT},
    "append_mla": _MLA_ROWS,
    "append_indexer": {"dtype": _SCORES, "fp4": _FLAG, "tokens": _SIZE, "page_size": _INDEXER_PAGE},
    "indexer_logits": _INDEXER | {"out_dtype": _SCORES},
    "indexer_select": _INDEXER | {"k": _SIZE},
    "indexer_schedule": {"requests": _integer(0, 2**14)},
    "top_k": {"dtype": _SCORES, "tokens": _SIZE, "columns": _COUNT, "k": _SIZE},
    "full": {"lost": _one_of("sizes", "kinds")},
}
_LOST = {"sizes": "calls that differ only in sizes or options", "kinds": "some kernels' calls"}


def read_trace(path: Path) -> list[Call]:
    """The distinct calls, in order. Members that this version does not know are passed over."""
    numbers: dict[str, int] = {}
    for number, line in _text_files.read_lines("--trace", path, MAX_MIB, _MAX_LINE_LENGTH):
        numbers.setdefault(line, number)
    if len(numbers) > MAX_CALLS:
        raise ValueError(f"--trace {path} has {len(numbers)} calls; the limit is {MAX_CALLS}")
    calls = []
    for line, number in numbers.items():
        try:
            calls.append(Call(number, _parse(line)))
        except ValueError as error:
            raise _text_files.refusal("--trace", path, error, number) from None
    found = [call for call in calls if call.fields["op"] != "full"]
    for _, fields in calls:
        if fields["op"] == "full":
            lost = _LOST[fields["lost"]]
            print(f"{path} lacks {lost}: a process reached its limit.", file=sys.stderr)
    if not found:
        raise ValueError(f"--trace {path} holds no call")
    return found


def kernels_of(path: Path, call: Call, arch: int) -> list[_compile.Kernel]:
    """What the call launches on such a GPU. It refuses a plan that the library would refuse."""
    try:
        return _kernels_of(call.fields, arch)
    except (ValueError, TypeError) as error:
        raise _text_files.refusal("--trace", path, error, call.line) from None


def _kernels_of(call: dict[str, Any], arch: int) -> list[_compile.Kernel]:
    if call["op"] == "merge_states":
        return _compile.merge_kernels(
            arch, call["dtype"], call["out_dtype"], call["states"], call["dim"]
        )
    if call["op"] == "append_kv":
        dims = call["head_dim"], call["value_dim"]
        return _compile.append_kernels(
            arch, call["dtype"], call["kv_dtype"], dims, call["compute_scales"]
        )
    if "spec" not in call:
        return _deepseek_kernels_of(call, arch)
    if call["op"] == "cascade":
        return _compile.cascade_kernels(arch, call["features"], call["levels"], **call["spec"])
    variant = call["variant"] and _variant_of(call["variant"])
    return _compile.attention_kernels(arch, None, call["features"], variant, **call["spec"])


def _deepseek_kernels_of(call: dict[str, Any], arch: int) -> list[_compile.Kernel]:
    operation = call["op"]
    if operation in ("mla", "sparse_mla"):
        return deepseek.mla_kernels(arch, call["dtype"], call["cache"], sparse=operation != "mla")
    if operation == "append_mla":
        return deepseek.append_mla_kernels(arch, call["dtype"], call["cache"])
    if operation == "append_indexer":
        return deepseek.append_indexer_kernels(arch, call["dtype"], call["fp4"])
    if operation == "indexer_schedule":
        return deepseek.indexer_schedule_kernels(arch)
    if operation == "top_k":
        return deepseek.top_k_kernels(arch, call["dtype"])
    form = call["fp4"], call["heads"], call["request_tokens"]
    to_float32, to_half = deepseek.indexer_kernels(arch, *form)
    if operation == "indexer_select":
        return [to_float32, *deepseek.top_k_kernels(arch, "float32")]
    return [to_float32 if call["out_dtype"] == "float32" else to_half]


def _variant_of(recorded: dict[str, Any]) -> Variant:
    """The constructor would put tensors first, but a C++ caller's order is part of the kernel."""
    rows = [(row["name"], row["dtype"], row["is_tensor"]) for row in recorded["parameters"]]
    definition = (recorded["source"], recorded["softmax"], *(item for row in rows for item in row))
    variant = Variant.__new__(Variant)
    variant.__setstate__((tuple(row[0] for row in rows), definition))
    return variant


def _parse(line: str) -> dict[str, Any]:
    record = _text_files.parse_json(line)
    version = _checked("", record, {"version": _SIZE})["version"]
    if version > VERSION:
        raise ValueError(
            f"its format version is {version}, and this pagewarp reads up to {VERSION}; upgrade it"
        )
    head = _checked("", record, {"op": _one_of(*_SCHEMAS)})
    fields: dict[str, Any] = head | _checked("", record, _SCHEMAS[head["op"]])
    if "batches" in fields and len(fields["batches"]) != fields["levels"]:
        raise ValueError(f"batches must have {fields['levels']} entries, one for each level")
    if head["op"] == "append_kv":
        quantises = fields["dtype"] in _HALF and fields["kv_dtype"] in _FP8
        if not quantises and (fields["dtype"] != fields["kv_dtype"] or fields["compute_scales"]):
            raise ValueError("append_kv must copy one type, or quantise 16 bits to FP8")
    return fields


def _checked(name: str, value: Any, schema: Any) -> Any:
    """The part of `value` that the schema describes."""

    def refusal(rule: str) -> ValueError:
        return ValueError(f"{name or 'it'} is {_text_files.shown(value)}; it must be {rule}")

    if isinstance(schema, _OrNull):
        return None if value is None else _checked(name, value, schema.schema)
    if isinstance(schema, _Rule):
        if not schema.holds(value):
            raise refusal(schema.text)
        return value
    if isinstance(schema, list):
        if not isinstance(value, list) or len(value) > _MAX_ITEMS:
            raise refusal(f"an array of up to {_MAX_ITEMS} items")
        return [_checked(f"{name}[{i}]", item, schema[0]) for i, item in enumerate(value)]
    if not isinstance(value, dict):
        raise refusal("an object")
    prefix = f"{name}." if name else ""
    for key in schema:
        if key not in value:
            raise ValueError(f"{prefix}{key} is missing")
    return {key: _checked(prefix + key, value[key], part) for key, part in schema.items()}
