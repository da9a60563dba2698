"""Routing and its adapters, against float64."""

from dataclasses import asdict, dataclass

import pytest
import torch
from harness.gemm import spread

from pagewarp import _compile, vllm
from pagewarp._moe import route_tokens
from pagewarp.flashinfer.fused_moe import fused_topk_deepseek


@dataclass(frozen=True)
class Router:
    picks: int = 8
    scoring: str = "softmax"
    groups: int = 1
    kept_groups: int = 1
    renormalize: bool = False
    scale: float = 1.0

    def run(self, target, logits, bias=None, id_dtype=torch.int32):
        shape = len(logits), self.picks
        ids = target.put(spread(torch.full(shape, -7, dtype=id_dtype), -7))
        weights = target.put(spread(torch.full(shape, torch.nan), torch.nan))
        tensors = {"bias": None if bias is None else target.put(bias), "ids": ids}
        placed = target.put(spread(logits, torch.inf))
        route_tokens(placed, **tensors, weights=weights, **asdict(self))
        return target.get(ids), target.get(weights)

    def assert_right(self, ids, weights, logits, bias=None, rtol=1e-5):
        scores = logits.double()
        if self.scoring != "identity":
            scores = scores.softmax(1) if self.scoring == "softmax" else scores.sigmoid()
        merits = (scores if bias is None else scores + bias).unflatten(1, (self.groups, -1))
        worths = _best(merits, 1 if bias is None else 2).values.sum(-1)
        kept = torch.zeros_like(worths).scatter(1, _best(worths, self.kept_groups).indices, 1)
        wanted = _best(merits.where(kept[..., None] > 0, -torch.inf).flatten(1), self.picks).indices
        assert torch.equal(ids.long(), wanted)
        exact = scores.gather(1, wanted)
        if self.renormalize:
            exact /= exact.sum(1, keepdim=True)
        torch.testing.assert_close(weights.double(), exact * self.scale, rtol=rtol, atol=0)


def _best(values, count):
    ordered = values.sort(descending=True, stable=True)
    return torch.return_types.sort([part[..., :count] for part in ordered])


def _normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(dtype)


DEEPSEEK = Router(8, "sigmoid", 8, 4, renormalize=True, scale=2.5)


@pytest.mark.parametrize(
    ("router", "experts", "dtype", "bias_dtype"),
    [
        (Router(renormalize=True), 128, torch.bfloat16, None),
        (Router(1, "sigmoid"), 1, torch.float32, None),
        (Router(32, scale=-3.0), 1000, torch.float16, torch.bfloat16),
        (DEEPSEEK, 256, torch.bfloat16, torch.float32),
        (Router(6, "softmax", 8, 3), 160, torch.float32, None),
        (Router(5, "identity", 3, 2), 150, torch.float32, torch.float16),
        (Router(2, "sigmoid", 32, 3), 32, torch.float32, torch.float32),
    ],
)
def test_random_logits(target, router, experts, dtype, bias_dtype):
    logits = _normal(13, experts, dtype=dtype)
    bias = None if bias_dtype is None else _normal(experts, dtype=bias_dtype) / 8
    id_dtype = torch.int64 if bias is None else torch.int32
    router.assert_right(*router.run(target, logits, bias, id_dtype), logits, bias)


def test_ties_go_to_the_lower_group_and_id(target):
    logits, bias = _normal(9, 256).round().clamp(-1, 1).bfloat16(), torch.zeros(256)
    DEEPSEEK.assert_right(*DEEPSEEK.run(target, logits, bias), logits, bias)


def test_logits_that_are_not_finite(target):
    logits = torch.full((4, 128), torch.nan, dtype=torch.bfloat16)
    logits[1] = -torch.inf
    logits[2, [70, 9, 100]] = torch.tensor([-torch.inf, 2, 2], dtype=torch.bfloat16)
    logits[3], logits[3, 127] = 1, torch.inf
    ids, weights = Router(renormalize=True).run(target, logits)
    first = list(range(8))
    assert ids.tolist() == [first, first, [9, 100, 70, *first[:5]], [127, *first[:7]]]
    assert weights.tolist() == [[0] * 8, [1 / 8] * 8, [0.5, 0.5] + [0] * 6, [1] + [0] * 7]


@pytest.mark.parametrize("logit", [-200.0, torch.nan])
def test_scores_that_sum_to_zero(target, logit):
    logits = torch.full((2, 256), logit, dtype=torch.bfloat16)
    ids, weights = DEEPSEEK.run(target, logits, torch.zeros(256))
    assert ids.tolist() == [list(range(8))] * 2
    assert not weights.any()


@pytest.mark.only("cpu", "gpu")
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize("id_dtype", [torch.uint32, torch.int64])
def test_vllm_top_k(target, scoring, id_dtype):
    logits = _normal(70, 128, dtype=torch.bfloat16)
    dtypes = torch.float32, id_dtype, torch.int32
    outputs = [torch.empty(70, 8, dtype=dtype, device=target.device) for dtype in dtypes]
    operation = getattr(vllm, f"topk_{scoring}")
    operation(*outputs, target.put(logits), True)
    weights, ids, places = (output.cpu().double() for output in outputs)
    Router(scoring=scoring, renormalize=True).assert_right(ids, weights, logits)
    assert torch.equal(places, torch.arange(560.0).view(8, 70).T)

    padding = torch.arange(70) > 60
    operation(*outputs, target.put(logits), is_padding=target.put(padding))
    assert torch.equal(outputs[1].cpu().long().int(), ids.masked_fill(padding[:, None], -1))


@pytest.mark.only("cpu", "gpu")
def test_deepseek_adapters(target):
    logits, bias = _normal(70, 256, dtype=torch.bfloat16), _normal(256) / 8
    placed, placed_bias = target.put(logits), target.put(bias)
    for scores, function in ((placed, 1), (placed.float().sigmoid(), 0)):
        weights, ids = vllm.grouped_topk(scores, 8, 4, 8, True, 2.5, placed_bias, function)
        DEEPSEEK.assert_right(ids.cpu(), weights.cpu(), logits, bias)
    weights, ids = torch.zeros_like(weights, dtype=torch.bfloat16), torch.zeros_like(ids)
    fused_topk_deepseek(placed, placed_bias, 8, 4, 8, 2.5, weights, ids)
    DEEPSEEK.assert_right(ids.cpu(), weights.cpu(), logits, bias, rtol=2**-8)


def test_no_tokens():
    ids, weights = route_tokens(torch.empty(0, 8), 2)
    assert ids.shape == weights.shape == (0, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"picks": 0}, "picks is 0"),
        ({"picks": 2**30}, "picks is 1073741824"),
        ({"picks": 5, "groups": 4}, "picks is 5"),
        ({"groups": 3}, "groups is 3; it must divide the 16 experts"),
        ({"kept_groups": 2}, "kept_groups is 2"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"scale": torch.inf}, "scale is inf"),
        ({"logits": torch.zeros(16)}, "logits has shape"),
        ({"logits": torch.zeros(3, 1025)}, "experts in logits is 1025"),
        ({"logits": torch.zeros(3, 16).double()}, "logits has dtype"),
        ({"bias": torch.zeros(15)}, "bias has shape"),
        ({"ids": torch.zeros(3, 2)}, "ids has dtype"),
        ({"weights": torch.zeros(1, 2).expand(3, 2)}, "weights has"),
    ],
)
def test_refuses(changes, message):
    with pytest.raises((ValueError, TypeError), match=f"route_tokens: .*{message}"):
        route_tokens(**{"logits": torch.zeros(3, 16), "picks": 2} | changes)


def test_lists_its_kernel():
    router = ("bfloat16", "float32", "float32", 256, "sigmoid", 8)
    (kernel,) = _compile._listed("route_tokens_kernels", 90, "auto", *router)
    assert ".groups = 8, .biased = true" in kernel.text
