"""A batch on a target, with its plan: the calls of an engine's step, and the check of them."""

from dataclasses import replace

import torch

import pagewarp
from harness import oracle
from harness.batch import UNWRITTEN, Batch
from harness.case import FP8
from harness.request import SCALES
from harness.targets import storage_of

LARGE_SCORES = 1 << 21  # From here on the oracle is worth the trip to a GPU, if the target has one.
# Each of these rounds Q, K or V to 16 bits once more, and so adds this many times the bound.
EXTRA_ROUNDINGS = {"rope": 2, "k": 1, "v": 0.5}


def make_workspace(target, spec, share=1):
    """All NaN, and `share` of the way from the minimum to the preferred size. None on the CPU."""
    size = pagewarp.attention_workspace_size(**spec, device=target.device)
    if size.preferred == 0:
        return None
    extra = int((size.preferred - size.minimum) * share)
    return target.poisoned_bytes(size.minimum + extra)


class Step:
    """A "single" case has no plan, and runs through `pagewarp.attention`."""

    def __init__(self, target, batch, *, workspace=None, **maxima):
        self.target, self.batch = target, batch
        self.tensors = {name: target.put(tensor) for name, tensor in batch.tensors.items()}
        spec = batch.spec() | maxima
        if workspace is None:
            workspace = make_workspace(target, spec, batch.case.workspace)
        self.workspace, self.plan = workspace, None
        if batch.case.index != "single":
            self.plan = pagewarp.AttentionPlan(**spec, device=target.device, workspace=workspace)

    def load(self, batch):
        """Overwrites the buffers with a batch of the same shapes, and poisons the outputs again."""
        self.batch = batch
        for name, tensor in batch.tensors.items():
            self.target.write(self.tensors[name], tensor)

    def schedule(self):
        case, on = self.batch.case, self.tensors
        if self.plan is None:
            return
        if case.index == "lists":
            index = pagewarp.PageLists(on["kv_indptr"], on["pages"], on["lens"])
        elif case.index == "table":
            index = pagewarp.BlockTable(on["pages"], on["lens"])
        else:
            index = pagewarp.RaggedKV(on["kv_indptr"])
        hint = case.causal if case.hint is None else case.hint
        window_left = case.window_left if case.window_hint else None
        self.plan.schedule(on["query_indptr"], index, causal=hint, window_left=window_left)

    def run(self, **changes):
        case = self.batch.case
        arguments = {name: self.tensors[name] for name in ("q", "k", "v", "out")}
        arguments["lse"] = self.tensors["lse"] if case.with_lse else None
        arguments |= run_options(case, self.tensors) | changes
        if self.plan is None:
            return pagewarp.attention(**arguments, workspace=self.workspace)
        return self.plan.run(**arguments)

    def enqueue(self):
        self.schedule()
        self.run()

    def results(self):
        return self.target.get(self.tensors["out"]), self.target.get(self.tensors["lse"])

    def verify(self, status=pagewarp.Status.OK, **changes):
        """Checks the status, and every element of the outputs. Returns those, on the CPU."""
        assert self.plan is None or self.plan.take_status() == status
        out, lse = self.results()
        verify(self.batch, out, lse, self.target.oracle_device, **changes)
        return out, lse


def run_options(case, on):
    """The keywords of a run, given the case's tensors on their device."""
    names = ("causal", "scale", "layout", "window_left", "soft_cap")
    options = {name: getattr(case, name) for name in names}
    options |= {"alibi": on.get("alibi", case.alibi), "sinks": on.get("sinks")}
    if case.rope:
        options["rope"] = pagewarp.Rope(*case.rope)
    if case.positions:
        options["positions"] = pagewarp.Positions(
            *(on.get(name) for name in ("first_query", "first_key", "queries"))
        )
    if masks := [kind.argument(on) for kind in case.masks]:
        options["mask"] = masks if len(masks) > 1 else masks[0]
    for name, number in SCALES.items():
        if case.scale_kind(name):
            options[f"{name}_scale"] = on.get(f"{name}_scale", number)
    if case.variant:
        options["variant"] = library_variant(case.variant)
        options["variant_args"] = {
            name: on[f"variant.{name}"] if torch.is_tensor(argument) else argument[0]
            for name, argument in case.variant.arguments.items()
        }
    return options


def library_variant(variant):
    tensors, scalars = {}, {}
    for name, argument in variant.arguments.items():
        if torch.is_tensor(argument):
            tensors[name] = str(argument.dtype).removeprefix("torch.")
        else:
            scalars[name] = argument[1]
    return pagewarp.Variant(
        variant.source, tensors=tensors, scalars=scalars, softmax=variant.softmax
    )


def check(target, case, status=pagewarp.Status.OK):
    """Schedules, runs and verifies a Case, or a Batch that the test has edited."""
    step = Step(target, case if isinstance(case, Batch) else Batch(case))
    step.enqueue()
    return step.verify(status)


def exact_results(batch, fast_device="cpu", **changes):
    """The oracle's `out`, as it should be stored, and `lse`. Rows of no request are zero."""
    case = replace(batch.case, **changes)
    out, lse = (torch.zeros(batch.tensors[n].shape, dtype=torch.float64) for n in ("out", "lse"))
    names = ("causal", "scale", "window_left", "soft_cap", "rope", "variant")
    options = {name: getattr(case, name) for name in names}
    options["sinks"] = batch.tensors["sinks"] if case.sinks else None
    if case.alibi:
        standard = oracle.standard_slopes(case.heads[0])
        options["slopes"] = standard if case.alibi is True else batch.tensors["alibi"]
    for index, request in enumerate(batch.requests):
        scores = len(request.q) * len(request.k) * case.heads[0]
        device = fast_device if scores >= LARGE_SCORES and not case.variant else "cpu"
        own_out, own_lse = oracle.attend(
            *(request.real(name, device) for name in "qkv"),
            **options,
            positions=request.positions,
            first_key=request.first_key,
            mask=request.mask(case),
            request=index,
        )
        out[request.rows] = own_out.cpu() / request.scales["out"][..., None]
        lse[request.rows] = own_lse.cpu()
    return out, lse


def row_bound(case):
    bound = oracle.BOUNDS[case.dtype]
    if case.dtype in FP8:
        return bound
    extra = {"rope": case.rope is not None} | {name: case.scales_by_token(name) for name in "kv"}
    bound *= 1 + sum(EXTRA_ROUNDINGS[name] for name, rounds in extra.items() if rounds)
    if case.dtype == torch.float16 and case.out_dtype == torch.bfloat16:
        bound += oracle.BOUNDS[torch.bfloat16] - oracle.BOUNDS[torch.float16]
    return bound


def verify(batch, out, lse, fast_device="cpu", **changes):
    """The rows of `batch.requests` match the oracle, and nothing else in the storage is written."""
    case = replace(batch.case, **changes)
    exact_out, exact_lse = exact_results(batch, fast_device, **changes)
    owned = torch.zeros(len(out), dtype=torch.bool)
    for request in batch.requests:
        owned[request.rows] = True
    assert owned.any(), "no request has a query, so there is nothing to compare"

    bound = row_bound(case)
    oracle.assert_rows_close(_only(out, owned), exact_out, bound)
    if case.dtype in FP8:
        bound = oracle.FP8_OVERALL_BOUND
        assert oracle.overall_error(_only(out, owned), exact_out) < bound
    assert_unwritten(out, but=owned)
    if case.with_lse:
        # With equal scores the sum counts the visible keys, and one too many or few must show.
        counts = case.scores == "zero" and case.alibi is not True
        oracle.assert_lse_close(_only(lse, owned), exact_lse, 2e-5 if counts else bound)
    assert_unwritten(lse, but=owned if case.with_lse else None)


def assert_unwritten(tensor, but=None):
    """All of the storage still holds its poison, but for the given rows of the tensor."""
    storage = oracle.bits(storage_of(tensor)).clone()
    if but is not None:
        storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())[but] = UNWRITTEN
    written = (storage != UNWRITTEN).nonzero().flatten()
    assert len(written) == 0, (
        f"{len(written)} elements that no request owns were written, from offset {int(written[0])} "
        f"of a tensor of shape {tuple(tensor.shape)} and strides {tensor.stride()}"
    )


def _only(tensor, rows):
    """Zeroes the other rows, so that indices in a report are those of the whole tensor."""
    kept = tensor.clone()
    oracle.bits(kept)[~rows] = 0
    return kept
