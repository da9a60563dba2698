"""Times the calls of a trace. It has no lengths, so they are made up from its shapes."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tqdm import tqdm

from pagewarp._cascade import cascade_workspace_size
from pagewarp._trace import Call
from pagewarp.bench import _peers, _replay_deepseek, _runner
from pagewarp.bench._movers import AppendWorkload, MergeWorkload
from pagewarp.bench._report import OURS, Result, attempt, describe
from pagewarp.bench._requests import Requests
from pagewarp.bench._shaped import ShapedWorkload
from pagewarp.bench._shaped_case import MAX_QUERY_TOKENS, ShapedCase
from pagewarp.bench._workload import Candidate, Workload, require_memory


def name_of(call: Call) -> str:
    fields = call.fields
    return f"{call.line}:{fields['op']}-{fields.get('tokens', fields.get('requests'))}"


def run(call: Call, device: str, *, with_peers: bool) -> Iterator[Result]:
    name, place = name_of(call), _runner.device_name(device)
    if reason := _why_not(call.fields):
        yield Result(name, OURS, place, skipped=reason)
        return
    try:
        work = _workload(call, device)
    except (RuntimeError, ValueError) as error:
        yield Result(name, OURS, place, failure=describe(error))
        return
    set_ups: dict[str, Callable[[], Candidate]] = {OURS: work.candidate}
    if with_peers and isinstance(work, ShapedWorkload):
        set_ups |= _peers.attention_peers(work)
    for impl, set_up in set_ups.items():
        yield attempt(name, impl, place, partial(_runner.measure, work, set_up, device))


def case_of(call: Call) -> ShapedCase:
    """Of an attention or cascade call that has queries."""
    fields, spec = call.fields, call.fields["spec"]
    *shared, own = fields["batches"]
    slots = spec["page_size"] or 1
    shared_keys = sum(_keys_of(fields, level) // max(level["requests"], 1) for level in shared)
    requests = _requests(fields)
    return ShapedCase(
        name_of(call),
        requests,
        **{name: spec[name] for name in ("query_heads", "kv_heads", "head_dim", "batch_invariant")},
        **{name: spec[name] for name in ("dtype", "kv_dtype", "out_dtype")},
        **{name: fields[name] for name in ("causal", "window_left", "soft_cap")},
        value_dim=None if spec["value_dim"] == spec["head_dim"] else spec["value_dim"],
        page_size=slots if shared else spec["page_size"],
        tree="tree_mask" in fields["features"]
        and all(queries == spec["max_query_len"] for queries, _ in requests),
        shared_prefix=max(shared_keys // slots, 1) * slots if shared else 0,
        heads_first=fields["layout"] == "HND",
        block_table=own["form"] == "block_table",
        maxima=(spec["max_requests"], spec["max_query_tokens"], spec["max_query_len"]),
    )


def _tokens(fields: dict[str, Any]) -> int:
    spec, requests = fields["spec"], fields["batches"][-1]["requests"]
    return int(min(fields["tokens"], spec["max_query_tokens"], requests * spec["max_query_len"]))


def _keys_of(fields: dict[str, Any], batch: dict[str, Any]) -> int:
    """The most keys that a batch's index and the cache have room for."""
    rows, slots = int(fields["kv_rows"]), fields["spec"]["page_size"]
    if slots is None:
        return rows // int(fields["levels"])
    lists = batch["requests"] if batch["form"] == "block_table" else 1
    return int(min(lists * batch["page_entries"] * slots, rows))


def _requests(fields: dict[str, Any]) -> Requests:
    own, tokens = fields["batches"][-1], _tokens(fields)
    count = min(own["requests"], tokens)
    keys = max(_keys_of(fields, own) // own["requests"], 1)
    query_lens = (tokens // count + (index < tokens % count) for index in range(count))
    masked = fields["causal"] or fields["window_left"] is not None or fields["features"]
    return tuple((queries, max(keys, queries) if masked else keys) for queries in query_lens)


def _why_not(fields: dict[str, Any]) -> str | None:
    if fields["op"] in _replay_deepseek.WORKLOADS:
        if fields.get("tokens", 0) > MAX_QUERY_TOKENS:
            return f"it has {fields['tokens']} tokens, and only up to {MAX_QUERY_TOKENS} are timed"
        return "it has no queries or no keys" if _replay_deepseek.is_empty(fields) else None
    if "spec" not in fields:
        return None
    if fields["variant"]:
        return "a trace does not hold a variant's arguments"
    if not 0 < _tokens(fields) <= MAX_QUERY_TOKENS:
        return f"it has {_tokens(fields)} queries, and only 1 to {MAX_QUERY_TOKENS} are timed"
    return None


def _workload(call: Call, device: str) -> Workload:
    fields = call.fields
    if fields["op"] == "merge_states":
        return MergeWorkload(fields, device)
    if fields["op"] == "append_kv":
        return AppendWorkload(fields, device)
    if make := _replay_deepseek.WORKLOADS.get(fields["op"]):
        _announce_left_out(call, _replay_deepseek.left_out(fields))
        return make(fields, device)
    case = case_of(call)
    if case.shared_prefix and device == "cpu":  # Its plan holds a state for the most queries.
        require_memory(device, cascade_workspace_size(**case.spec(), device=device).preferred)
    kept = ("soft_cap", "tree_mask") if case.tree else ("soft_cap",)
    left_out = [name for name in fields["features"] if name not in kept]
    left_out += [name for name in ("sinks", "positions", "lse") if fields[name]]
    _announce_left_out(call, left_out)
    if case.shared_prefix and [level["requests"] for level in fields["batches"][:-1]] != [1]:
        tqdm.write(f"{case.name} is timed with one prefix that all requests share", file=sys.stderr)
    return ShapedWorkload(case, device)


def _announce_left_out(call: Call, names: list[str]) -> None:
    if names:
        tqdm.write(f"{name_of(call)} is timed without {', '.join(names)}", file=sys.stderr)
