"""A batch on a target, with its plan: the calls of an engine's step, and the check of them."""

import torch

import pagewarp
from harness import oracle
from harness.batch import UNWRITTEN, Batch
from harness.targets import storage_of

LARGE_SCORES = 1 << 21  # From here on the oracle is worth the trip to a GPU, if the target has one.


def make_workspace(target, spec, share=1):
    """All NaN, and `share` of the way from the minimum to the preferred size. None on the CPU."""
    size = pagewarp.attention_workspace_size(**spec, device=target.device)
    if size.preferred == 0:
        return None
    extra = int((size.preferred - size.minimum) * share)
    return target.poisoned_bytes(size.minimum + extra)


class Step:
    def __init__(self, target, batch, *, workspace=None, **maxima):
        self.target, self.batch = target, batch
        self.tensors = {name: target.put(tensor) for name, tensor in batch.tensors.items()}
        spec = batch.spec() | maxima
        if workspace is None:
            workspace = make_workspace(target, spec, batch.case.workspace)
        self.workspace = workspace
        self.plan = pagewarp.AttentionPlan(**spec, device=target.device, workspace=workspace)

    def load(self, batch):
        """Overwrites the buffers with a batch of the same shapes, and poisons the outputs again."""
        self.batch = batch
        for name, tensor in batch.tensors.items():
            self.target.write(self.tensors[name], tensor)

    def schedule(self):
        case, on = self.batch.case, self.tensors
        if case.index == "lists":
            index = pagewarp.PageLists(on["kv_indptr"], on["pages"], on["lens"])
        elif case.index == "table":
            index = pagewarp.BlockTable(on["pages"], on["lens"])
        else:
            index = pagewarp.RaggedKV(on["kv_indptr"])
        hint = case.causal if case.hint is None else case.hint
        self.plan.schedule(on["query_indptr"], index, causal=hint)

    def run(self, **changes):
        case = self.batch.case
        arguments = {name: self.tensors[name] for name in ("q", "k", "v", "out")}
        arguments |= {"causal": case.causal, "scale": case.scale, "layout": case.layout}
        arguments["lse"] = self.tensors["lse"] if case.with_lse else None
        return self.plan.run(**arguments | changes)

    def enqueue(self):
        self.schedule()
        self.run()

    def results(self):
        return self.target.get(self.tensors["out"]), self.target.get(self.tensors["lse"])

    def verify(self, status=pagewarp.Status.OK, **changes):
        """Checks the status, and every element of the outputs. Returns those, on the CPU."""
        assert self.plan.take_status() == status
        out, lse = self.results()
        verify(self.batch, out, lse, self.target.oracle_device, **changes)
        return out, lse


def check(target, case, status=pagewarp.Status.OK):
    """Schedules, runs and verifies a Case, or a Batch that the test has edited."""
    step = Step(target, case if isinstance(case, Batch) else Batch(case))
    step.enqueue()
    return step.verify(status)


def verify(batch, out, lse, fast_device="cpu", **changes):
    """The rows of `batch.requests` match the oracle, and nothing else in the storage is written."""
    case = batch.case
    options = {"causal": case.causal, "scale": case.scale} | changes
    exact_out = torch.zeros(out.shape, dtype=torch.float64)
    exact_lse = torch.zeros(lse.shape, dtype=torch.float64)
    owned = torch.zeros(len(out), dtype=torch.bool)
    for request in batch.requests:
        rows = slice(request.first_row, request.first_row + len(request.q))
        scores = len(request.q) * len(request.k) * case.heads[0]
        device = fast_device if scores >= LARGE_SCORES else "cpu"
        inputs = (tensor.to(device) for tensor in (request.q, request.k, request.v))
        exact_out[rows], exact_lse[rows] = (t.cpu() for t in oracle.attend(*inputs, **options))
        owned[rows] = True
    assert owned.any(), "no request has a query, so there is nothing to compare"

    bound = oracle.BOUNDS[case.dtype]
    oracle.assert_rows_close(_only(out, owned), exact_out, bound)
    assert_unwritten(out, but=owned)
    if case.with_lse:
        # With equal scores the sum counts the visible keys, and one too many or few must show.
        lse_bound = 2e-5 if case.scores == "zero" else bound
        oracle.assert_lse_close(_only(lse, owned), exact_lse, lse_bound)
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
    kept[~rows] = 0
    return kept
