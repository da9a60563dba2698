"""The peers of the indexer, top-k and sampling."""

from functools import partial

import torch

from pagewarp.bench._checks import WrongResultError
from pagewarp.bench._indexer import IndexerWorkload
from pagewarp.bench._sampling import SamplingWorkload
from pagewarp.bench._top_k import TopKWorkload
from pagewarp.bench._torch_peers.common import ROW_BOUND, Peers, allocating, copies_of
from pagewarp.bench._workload import Candidate

_MOST_HEAD_SCORES = 1 << 30  # PyTorch stores every head's, in 16 bits.


def of_indexer(work: IndexerWorkload) -> Peers:
    shape = work.shape
    head_scores = shape.requests * shape.tokens * shape.heads * shape.keys
    return {"torch-bf16": partial(_indexer, work)} if head_scores <= _MOST_HEAD_SCORES else {}


def _indexer(work: IndexerWorkload) -> Candidate:
    """It masks nothing. Of a selection, the logits are checked."""
    shape, (q, weights, k) = work.shape, work.widened()
    q = q.view(shape.requests, -1, q.shape[-1])
    keys = copies_of(k.view(shape.requests, shape.keys, -1), work.copies)

    def compute(copy: int) -> list[torch.Tensor]:
        scores = torch.bmm(q, keys[copy].mT).relu_().view(-1, shape.heads, shape.keys)
        logits = torch.bmm(weights.unsqueeze(1), scores).squeeze(1)
        if shape.picks:
            logits.topk(min(shape.picks, shape.keys), sorted=False)
        return [logits]

    return allocating(compute, partial(work.error_of, bound=ROW_BOUND))


def of_top_k(work: TopKWorkload) -> Peers:
    return {"torch-topk": partial(_top_k, work)}


def _top_k(work: TopKWorkload) -> Candidate:
    scores = work.inputs[0]
    k = min(work.k, scores.shape[1])

    def error_of(picks: torch.Tensor) -> float:
        """PyTorch breaks ties in no fixed way, so the scores are compared."""
        picked = scores.gather(1, picks.clamp(min=0)).sort().values
        if (picks < 0).any() or not torch.equal(picked, scores.sort().values[:, -k:]):
            raise WrongResultError("a row has wrong picks")
        return 0.0

    return allocating(lambda copy: [work.inputs[copy].topk(k, sorted=False).indices], error_of)


def of_sampling(work: SamplingWorkload) -> Peers:
    return {"torch-topk" if work.case.top_k else "torch-sort": partial(_sampling, work)}


def _sampling(work: SamplingWorkload) -> Candidate:
    case = work.case

    def compute(copy: int) -> list[torch.Tensor]:
        logits = work.inputs[copy]
        ranked, tokens = logits.topk(case.top_k) if case.top_k else logits.sort(descending=True)
        probs = ranked.softmax(1, dtype=torch.float32)
        dropped = probs.cumsum(1) - probs >= case.top_p
        if case.filters:
            least = ranked.masked_fill(dropped, torch.inf).amin(1, keepdim=True)
            return [logits.masked_fill(logits < least, -torch.inf).softmax(1, dtype=torch.float32)]
        # The likeliest over exponential noise is a draw; `multinomial` would check on the host.
        races = probs.div_(torch.empty_like(probs).exponential_()).masked_fill_(dropped, -1)
        return [tokens.gather(1, races.argmax(1, keepdim=True)).squeeze(1)]

    return allocating(compute, work.error_of)
