"""What the sampling calls refuse, what they allocate, and where their random numbers come from."""

import math
import re

import numpy as np
import pytest
import torch
from harness import sampling

from pagewarp._sampling import filter_scores, sample, sampling_workspace_bytes, verify_drafts

SCORES = torch.zeros(3, 1000)
ROWS = torch.zeros(5).int()
OFFSETS = torch.zeros(3).long()


def refused(error, message):
    return pytest.raises(error, match=re.escape(message))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature is -1; it must be finite and at least 0"),
        ({"temperature": math.inf}, ValueError, "temperature is inf"),
        ({"temperature": 2, "kind": "probs"}, ValueError, "temperature is set"),
        ({"top_k": -1}, ValueError, "top_k is -1"),
        ({"top_k": 1.5}, TypeError, "top_k"),
        ({"top_p": 1.5}, ValueError, "top_p is 1.5; it must be from 0 to 1"),
        ({"top_p": math.nan}, ValueError, "top_p is nan"),
        ({"min_p": -0.5}, ValueError, "min_p is -0.5"),
        ({"top_p": torch.ones(2)}, ValueError, "top_p has shape [2]"),
        ({"top_p": torch.ones(5), "rows": ROWS}, ValueError, "top_p has shape [5]"),
        ({"min_p": torch.ones(3, 1)}, ValueError, "min_p has shape [3, 1]"),
        ({"temperature": torch.ones(3).half()}, TypeError, "temperature"),
        ({"top_k": torch.ones(3)}, TypeError, "top_k"),
        ({"kind": "odds"}, ValueError, "kind is 'odds'"),
        ({"seed": OFFSETS, "rows": ROWS}, ValueError, "seed has shape [3]"),
        ({"seed": OFFSETS.int()}, TypeError, "seed"),
        ({"seed": 1 << 64}, TypeError, "seed"),
        ({"seed": 1, "advance": True}, ValueError, "advance is set, and offset is a number"),
        ({"seed": 1, "offset": OFFSETS[:1].expand(3), "advance": True}, ValueError, "offset"),
        ({"seed": 1, "offset": OFFSETS, "out": OFFSETS}, ValueError, "offset"),
        ({"offset": 4}, ValueError, "they need an int or tensor seed"),
        ({"rows": ROWS, "out": ROWS}, ValueError, "rows"),
        ({"out": ROWS}, ValueError, "out has shape [5]"),
        ({"log_probs": torch.zeros(3).half()}, TypeError, "log_probs"),
        ({"valid": torch.zeros(4).bool()}, ValueError, "valid has shape [4]"),
        ({"valid": np.broadcast_to(np.zeros(3, bool), 3)}, ValueError, "valid is read-only"),
        ({"scores": SCORES[0]}, ValueError, "scores has shape [1000]"),
        ({"scores": SCORES[:, ::2]}, ValueError, "scores has"),
        ({"scores": SCORES.double()}, TypeError, "scores"),
        ({"scores": SCORES[:, :0]}, ValueError, "the vocabulary size is 0"),
        ({"scores": torch.empty(1, 2**20 + 1)}, ValueError, "the vocabulary size is 1048577"),
        ({"scores": SCORES[:0], "rows": ROWS}, ValueError, "scores has no row"),
        ({"scores": [[1.0]]}, TypeError, "of type list"),
    ],
)
def test_sample_refuses(arguments, error, message):
    with refused(error, message):
        sample(**{"scores": SCORES} | arguments)


def test_filter_scores_refuses():
    with refused(ValueError, "only logits can be masked"):
        filter_scores(SCORES, kind="probs", out_kind="logits")
    with refused(TypeError, "out"):
        filter_scores(SCORES, out=SCORES.half())
    with refused(ValueError, "out has shape [3, 999]"):
        filter_scores(SCORES, out=torch.empty(3, 999))
    with refused(ValueError, "scores"):
        filter_scores(SCORES.view(torch.float16)[:, :1000], out=SCORES)


def test_verify_drafts_refuses():
    probs, tokens = torch.ones(2, 4, 8), torch.zeros(2, 3).int()
    with refused(ValueError, "draft_probs has shape [2, 4, 8]"):
        verify_drafts(probs, tokens, probs)
    with refused(TypeError, "draft_probs"):
        verify_drafts(probs[:, :3].half(), tokens, probs)
    with refused(ValueError, "draft_tokens has shape [2, 2]"):
        verify_drafts(probs[:, :3], tokens[:, :2], probs)
    with refused(ValueError, "emitted has shape [5]"):
        verify_drafts(probs[:, :3], tokens, probs, emitted=ROWS)
    with refused(ValueError, "the second axis of target_probs is 1026"):
        verify_drafts(probs, tokens, torch.ones(2, 1026, 8))


@pytest.mark.only("sim", "gpu")
def test_a_gpu_refuses_a_short_workspace_and_host_settings(target):
    scores, out = target.put(SCORES), target.put(torch.zeros(3).int())
    size = sampling_workspace_bytes(*SCORES.shape, device=target.device)
    with refused(ValueError, f"it must have at least {size} bytes"):
        sample(scores, seed=1, out=out, workspace=target.poisoned_bytes(size - 1))
    with refused(ValueError, "top_p is on device cpu"):
        sample(scores, seed=1, out=out, top_p=torch.ones(3), workspace=target.poisoned_bytes(size))


def test_the_reference_generator_is_philox():
    """Known answers of the Random123 library. Other tests hold every draw to this generator."""
    assert sampling.philox((0,) * 4, (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ones = (0xFFFFFFFF,) * 2
    assert sampling.philox(ones * 2, ones) == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


def test_numpy_arrays():
    scores = sampling.logits(8, 1000, spread=0.1)
    tokens = sample(scores.numpy(), top_k=np.full(8, 500), seed=np.int64(3))
    assert tokens.dtype == np.int32
    assert tokens.tolist() == sample(scores, top_k=500, seed=3).tolist()
    assert sample(scores.numpy()).tolist() != sample(scores.numpy()).tolist()
    np.testing.assert_allclose(filter_scores(scores.numpy()), scores.softmax(1), rtol=1e-5)


@pytest.mark.only("cpu", "gpu")
def test_generators_advance_and_can_be_reseeded(target):
    scores, own = SCORES.to(target.device), torch.Generator(target.device)
    for reseed, seed in ((torch.manual_seed, None), (own.manual_seed, own)):
        runs = []
        for _ in range(2):
            reseed(2**64 - 5)
            runs.append([sample(scores, seed=seed).tolist() for _ in range(2)])
        assert runs[0] == runs[1]
        assert runs[0][0] != runs[0][1]
