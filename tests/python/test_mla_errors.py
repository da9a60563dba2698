"""What MLA refuses, and that the message names the argument and the rule."""

import numpy as np
import pytest
import torch
from harness.mla import FP8, SCALE, Dense, int32

from pagewarp import BlockTable, RaggedKV
from pagewarp._mla import MlaPlan, mla_workspace_size, sparse_mla, sparse_mla_workspace_size
from pagewarp._mla_cache import MlaCache

SPEC = {"heads": 4, "dtype": "bfloat16", "page_size": 8, "max_query_tokens": 2, "device": "cpu"}
TABLE = BlockTable(int32([[0]]), int32([3]))


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def floats(*shape):
    return torch.ones(shape)


def rows(width=576, dtype=torch.bfloat16):
    return zeros(3, 8, width, dtype=dtype)


def run_dense(**changes):
    plan = MlaPlan(**SPEC)
    plan.schedule(int32([0, 2]), TABLE)
    return plan.run(**{"q": zeros(2, 4, 576), "cache": rows(), "scale": SCALE} | changes)


def run_sparse(**changes):
    arguments = {"q": zeros(2, 4, 576), "cache": rows(), "slots": int32([[0], [1]]), "scale": SCALE}
    return sparse_mla(**arguments | changes)


SHARED_Q = zeros(2, 4, 576)
RECORDS = rows(656, torch.uint8)
SHARED_MISTAKES = {
    "576 channels, or 512 latent ones, or be 656 of uint8": {"cache": rows(640)},
    r"\[3, 8, 576\] and dtype uint8": {"cache": rows(576, torch.uint8)},
    r"cache.rows has shape \[24, 576\]": {"cache": zeros(24, 576)},
    "cache.rows has dtype float16": {"cache": rows(dtype=torch.float16)},
    "cache.rows is a list or tuple": {"cache": (rows(512), rows(64))},
    "cache.rows .* aligned to 16 bytes": {"cache": rows(580)[..., :576]},
    "cache.rope is given, but": {"cache": MlaCache(rows(), rows(64))},
    r"cache.rope .* \[pages=3, page_size=8, channels=64\]": {
        "cache": MlaCache(rows(512), rows(32))
    },
    "cache.rope has dtype bfloat16": {"cache": MlaCache(rows(512, FP8), rows(64))},
    "latent_scale is given, but the cache is not FP8": {"cache": MlaCache(rows(), None, 2.0)},
    "hold their own scales": {"cache": MlaCache(RECORDS, rope_scale=2.0)},
    "rope_scale is given, but .* no rotary": {"cache": MlaCache(rows(512, FP8), rope_scale=2.0)},
    "latent_scale .* groups=4": {"cache": MlaCache(rows(dtype=FP8), None, floats(3, 8, 2))},
    "latent_scale is -1": {"cache": MlaCache(rows(dtype=FP8), None, -1.0)},
    "rope_scale .* one element": {"cache": MlaCache(rows(dtype=FP8), None, None, floats(2))},
    "q has shape .* 576 channels, or 512": {"q": zeros(2, 4, 128)},
    "q has dtype float32": {"q": floats(2, 4, 576)},
    "q .* stride 1": {"q": zeros(2, 4, 1152)[..., ::2]},
    "q has none; give q_rope": {"q": zeros(2, 4, 512)},
    "the cache has none": {"cache": rows(512)},
    "q_rope is given, but": {"q_rope": zeros(2, 4, 64)},
    "q_rope .* channels=64": {"q": zeros(2, 4, 512), "q_rope": zeros(1, 4, 64)},
    r"out .* \[tokens=2, heads=4, channels=512\]": {"out": zeros(1, 4, 512)},
    "out .* must not overlap or interleave": {"out": zeros(1, 4, 512).expand(2, 4, 512)},
    "out starts at the same address as q": {"q": SHARED_Q, "out": SHARED_Q[..., :512]},
    r"lse .* \[tokens=2, heads=4\]": {"lse": floats(4, 2)},
    "return_lse is 1": {"return_lse": 1},
    r"sinks .* \[heads=4\]": {"sinks": floats(5)},
    ": scale is 0": {"scale": 0.0},
    ": scale is None": {"scale": None},
    "q_scale .* one element": {"q_scale": floats(4)},
    "out_scale has dtype bfloat16": {"out_scale": zeros(1)},
}
DENSE_MISTAKES = {
    "q .* heads=4": {"q": zeros(2, 5, 576)},
    "cache.rows .* page_size=8": {"cache": zeros(3, 16, 576)},
    "causal is an int": {"causal": 1},
}
SPARSE_MISTAKES = {
    "head count of q is 257; it must be from 1 to 256": {"q": zeros(2, 257, 576)},
    "go with bfloat16, not float16": {"q": zeros(2, 4, 576).half(), "cache": RECORDS},
    "slots has dtype int64": {"slots": zeros(2, 1, dtype=torch.int64)},
    r"slots .* \[tokens=2, count\]": {"slots": int32([0, 1])},
    "slots .* stride 1": {"slots": int32([[0, 1], [2, 3]]).T},
    r"counts .* \[tokens=2\]": {"counts": int32([1])},
    "status .*elements=1": {"status": int32([0, 0])},
    "status is read-only": {"status": np.broadcast_to(np.int32(0), (1,))},
    "workspace .* contiguous": {"workspace": floats(8)[::2]},
    "workspace starts at the same address as q": {"q": SHARED_Q, "workspace": SHARED_Q},
    "workspace starts at the same address as cache": {"cache": RECORDS, "workspace": RECORDS},
    "workspace starts at the same address as lse": dict.fromkeys(
        ("lse", "workspace"), floats(2, 4)
    ),
    "workspace .* as counts": dict.fromkeys(("counts", "workspace"), int32([1, 1])),
}


@pytest.mark.parametrize("message", SHARED_MISTAKES | DENSE_MISTAKES)
def test_run(message):
    with pytest.raises((ValueError, TypeError), match=f"^mla.run.*{message}"):
        run_dense(**(SHARED_MISTAKES | DENSE_MISTAKES)[message])


@pytest.mark.parametrize("message", SHARED_MISTAKES | SPARSE_MISTAKES)
def test_sparse(message):
    with pytest.raises((ValueError, TypeError), match=f"^sparse_mla.*{message}"):
        run_sparse(**(SHARED_MISTAKES | SPARSE_MISTAKES)[message])


@pytest.mark.parametrize("function", [MlaPlan, mla_workspace_size])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("heads", 0, ValueError),
        ("heads", 257, ValueError),
        ("dtype", "float8_e4m3fn", TypeError),
        ("page_size", None, TypeError),
        ("page_size", 0, ValueError),
        ("max_requests", (1 << 20) + 1, ValueError),
        ("max_query_tokens", (1 << 28) + 1, ValueError),
        ("max_query_len", 0, ValueError),
    ],
)
def test_spec(function, name, value, error):
    with pytest.raises(error, match=f"{name} is {value}; it must be"):
        function(**SPEC | {name: value})


def test_sparse_workspace_size():
    assert sparse_mla_workspace_size(heads=128, device="cpu") == (0, 0)
    with pytest.raises(ValueError, match="heads is 0"):
        sparse_mla_workspace_size(heads=0, device="cpu")


def test_schedule():
    plan = MlaPlan(**SPEC)
    with pytest.raises(TypeError, match="it must be PageLists or BlockTable"):
        plan.schedule(int32([0, 2]), RaggedKV(int32([0, 3])))
    with pytest.raises(ValueError, match="max_requests=1"):
        plan.schedule(int32([0, 1, 2]), TABLE)
    with pytest.raises(ValueError, match="call schedule before run"):
        plan.run(zeros(2, 4, 576), rows(), scale=SCALE)


@pytest.mark.only("sim", "gpu")
def test_small_workspace(target):
    spec = Dense(target, [(1, 1)]).spec()
    minimum = mla_workspace_size(**spec).minimum
    with pytest.raises(ValueError, match=f"at least {minimum} bytes"):
        MlaPlan(**spec, workspace=target.poisoned_bytes(minimum - 1))


@pytest.mark.parametrize("run", [run_dense, run_sparse])
@pytest.mark.parametrize(
    "convert", [torch.Tensor.clone, torch.Tensor.numpy], ids=["torch", "numpy"]
)
def test_outputs_are_allocated_like_q(run, convert, monkeypatch):
    monkeypatch.setitem(SPEC, "dtype", "float16")
    q, cache = convert(zeros(2, 4, 576).half()), convert(floats(3, 8, 576).half())
    out, lse = run(q=q, cache=cache, return_lse=True)
    assert type(out) is type(lse) is type(q)
    assert (tuple(out.shape), tuple(lse.shape), out.dtype) == ((2, 4, 512), (2, 4), q.dtype)
    assert (out == 1).all()
