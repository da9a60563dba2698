"""No operation writes to a read-only NumPy array, and each allocates its outputs for NumPy."""

import ml_dtypes
import numpy as np
import pytest

import pagewarp

ALLOCATE_NOTHING = ("append_kv", "append_indexer", "quantize")


def halves(*shape):
    return np.ones(shape, np.float16)


def floats(*shape):
    return np.ones(shape, np.float32)


def ints(*shape, dtype=np.int32):
    return np.zeros(shape, dtype)


def rope_append(q, k, positions, v, k_cache, v_cache, slots, **outputs):
    cache = pagewarp.RopeCache(v, k_cache, v_cache, slots)
    return pagewarp.apply_rope(q, k, positions, cache=cache, **outputs)


def select(q, weights, cache, pages, lengths, **outputs):
    keys = pagewarp.PagedIndexerKeys(cache, pages, lengths)
    return pagewarp.indexer_select(q, weights, keys, 2, **outputs)


def calls():
    """By name: the function, its inputs, the outputs that it needs, and those it does without."""
    fp8 = ml_dtypes.float8_e4m3fn
    row, head, status = halves(1, 64), halves(1, 1, 64), {"status": ints(1)}
    caches = {"k_cache": halves(1, 1, 1, 64), "v_cache": halves(1, 1, 1, 64)}
    state = {"out": halves(1, 1, 64), "lse": floats(1, 1)}
    packed = pagewarp.pack_weights(
        ints(8, 16), halves(8, 1), format="compressed-tensors", group_size=128
    )
    return {
        "attention": (pagewarp.attention, {"q": head, "k": head, "v": head}, {}, state),
        "merge_states": (
            lambda a, b, **outputs: pagewarp.merge_states([a, a], [b, b], **outputs),
            *({"a": head, "b": floats(1, 1)}, {}, state),
        ),
        "append_kv": (pagewarp.append_kv, {"k": head, "v": head, "slots": ints(1)}, caches, status),
        "append_indexer": (
            pagewarp.append_indexer,
            {"k": halves(1, 128), "slots": ints(1)},
            *({"cache": ints(1, 64, 132, dtype=np.uint8)}, status),
        ),
        "sparse_mla": (
            lambda **arrays: pagewarp.sparse_mla(**arrays, scale=1.0),
            {"q": halves(1, 1, 576), "cache": halves(1, 1, 576), "slots": ints(1, 1)},
            *({}, {"out": halves(1, 1, 512), "lse": floats(1, 1), **status}),
        ),
        "indexer_select": (
            select,
            {"q": np.ones((1, 32, 128), fp8), "weights": floats(1, 32), "pages": ints(1, 1)}
            | {"cache": ints(1, 64, 132, dtype=np.uint8), "lengths": ints(1) + 3},
            *({}, {"out": ints(1, 2), **status}),
        ),
        "norm": (pagewarp.norm, {"x": row}, {"residual": halves(1, 64)}, {"out": halves(1, 64)}),
        "gate": (pagewarp.gated_activation, {"x": row}, {}, {"out": halves(1, 32)}),
        "quantize": (
            pagewarp.quantize,
            *({"x": row}, {"out": np.zeros((1, 64), fp8)}, {"scales": floats(1)}),
        ),
        "rope": (
            pagewarp.apply_rope,
            {"q": head, "k": head, "positions": ints(1)},
            *({}, {"q_out": halves(1, 1, 64), "k_out": halves(1, 1, 64), **status}),
        ),
        "rope_append": (
            rope_append,
            {"q": head, "k": head, "v": head, "positions": ints(1), "slots": ints(1)},
            *(caches, status),
        ),
        "top_k": (
            lambda **arrays: pagewarp.top_k(k=2, **arrays),
            *({"scores": floats(1, 8)}, {}),
            {"out": ints(1, 2), "values": floats(1, 2), "raw_indices": ints(1, 2), **status},
        ),
        "sample": (
            lambda **arrays: pagewarp.sample(seed=1, advance=True, **arrays),
            *({"scores": floats(1, 8)}, {"offset": ints(1, dtype=np.int64)}),
            {"out": ints(1), "log_probs": floats(1), "valid": ints(1, dtype=bool)},
        ),
        "filter": (pagewarp.filter_scores, {"scores": floats(1, 8)}, {}, {"out": floats(1, 8)}),
        "verify_drafts": (
            lambda **arrays: pagewarp.verify_drafts(seed=1, **arrays),
            {"draft_probs": floats(1, 1, 8), "target_probs": floats(1, 2, 8)}
            | {"draft_tokens": ints(1, 1)},
            *({}, {"out": ints(1, 2), "emitted": ints(1), "accepted": ints(1)}),
        ),
        "scaled_gemm": (
            pagewarp.scaled_gemm,
            {"a": np.ones((1, 16), fp8), "weights": np.ones((8, 16), fp8), "bias": halves(8)},
            *({}, {"out": halves(1, 8), "workspace": ints(64)}),
        ),
        "packed_gemm": (
            lambda **arrays: pagewarp.packed_gemm(weights=packed, **arrays),
            *({"a": halves(1, 128)}, {}, {"out": halves(1, 8), "workspace": ints(64)}),
        ),
        "route_tokens": (
            lambda **arrays: pagewarp.route_tokens(picks=2, **arrays),
            *({"logits": floats(1, 8)}, {}, {"ids": ints(1, 2), "weights": floats(1, 2)}),
        ),
        "expert_layer": (
            pagewarp.expert_layer,
            {"x": row, "ids": ints(1, 1), "weights": floats(1, 1)}
            | {"gate_up": halves(1, 128, 64) / 64, "down": halves(1, 64, 64)},
            *({}, {"out": halves(1, 64), **status}),
        ),
    }


def read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


@pytest.mark.parametrize("operation", calls())
def test_inputs_may_be_read_only_and_outputs_may_not(operation):
    function, inputs, needed, optional = calls()[operation]
    arrays = {name: read_only(array) for name, array in inputs.items()} | needed | optional
    function(**arrays)
    for name in needed | optional:
        with pytest.raises(ValueError, match=f": {name} is read-only; it must be writable$"):
            function(**arrays | {name: read_only(arrays[name])})


@pytest.mark.parametrize("operation", [name for name in calls() if name not in ALLOCATE_NOTHING])
def test_allocated_outputs_equal_given_ones(operation):
    def first_result(with_optional):
        function, inputs, needed, optional = calls()[operation]
        result = function(**inputs, **needed, **(optional if with_optional else {}))
        return result[0] if isinstance(result, tuple) else result

    allocated, given = first_result(False), first_result(True)
    np.testing.assert_array_equal(allocated, given, strict=True)
