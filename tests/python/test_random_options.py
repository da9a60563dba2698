"""Types, options, shapes and lengths drawn together, from fixed seeds.

A config is what a kernel is compiled for. Those of a run cover as many pairs of values as they can,
and each gets several draws of everything else.
"""

import random
from dataclasses import replace

import pytest
import torch
from harness import variants
from harness.case import E4M3, E5M2, POSITION_KINDS, Case
from harness.masks import Blocks, Custom, Items, Tree, checkered
from harness.pairwise import spread
from harness.step import check
from harness.targets import KERNEL_SETS

DRAWS_PER_CONFIG = 5
CPU_CONFIGS = 60
GPU_CONFIGS = 40  # Of the kernel set that the GPU takes by itself.
OTHER_CONFIGS = 8  # Of each other set, and of each on the simulator.

FEATURES = (
    *("soft_cap", "alibi", "rope", "key_scales", "value_scales"),
    *("custom_mask", "tree_mask", "item_mask", "block_mask"),
)
CONFIGS = {
    "dtype": (torch.bfloat16, torch.float16, E4M3, E5M2),
    "kv_dtype": ("16-bit", E4M3, E5M2),
    "out_dtype": (torch.bfloat16, torch.float16, torch.float32, E4M3, E5M2),
    "head_dim": (32, 72, 128, 176, 256),
    "value_dim": (None, 56, 128, 208),
} | dict.fromkeys(FEATURES, (False, True))
# fp16 and bf16 do not mix.
CACHE_OF_16_BITS = {E4M3: torch.bfloat16, E5M2: torch.float16}


def pytest_generate_tests(metafunc):
    name = metafunc.config.getoption("target")
    if name == "cpu":
        metafunc.parametrize("config", spread(CONFIGS, CPU_CONFIGS), ids=range(CPU_CONFIGS))
        return
    counts = dict.fromkeys(KERNEL_SETS, OTHER_CONFIGS)
    if name == "gpu":
        counts["hopper" if torch.cuda.get_device_capability()[0] == 9 else "portable"] = GPU_CONFIGS
    configs = [
        pytest.param(config, marks=pytest.mark.kernel_sets(kernel_set), id=f"{kernel_set}.{number}")
        for seed, (kernel_set, count) in enumerate(counts.items())
        for number, config in enumerate(spread(CONFIGS | {"variant": (False, True)}, count, seed))
    ]
    metafunc.parametrize("config", configs)


def draw_length(rng, largest):
    edges = [n + step for n in (1, 16, 64, 128, 256) for step in (-1, 0, 1) if n + step <= largest]
    return rng.choice(edges) if rng.random() < 0.4 else rng.randint(0, largest)


def draw_batch(rng):
    ratio, kv_heads = rng.choice([1, 2, 3, 4, 7, 16]), rng.randint(1, 2)
    narrow = rng.randint(1, 16 // ratio), draw_length(rng, rng.choice([300, 2500]))
    wide = rng.randint(16 // ratio + 1, 200 // ratio), draw_length(rng, rng.choice([300, 1500]))
    others = [(draw_length(rng, 6), draw_length(rng, 150)) for _ in range(rng.randint(0, 3))]
    index = rng.choice(["lists", "lists", "table", "table", "ragged", "single"])
    requests = rng.sample([narrow, wide, *others], 2 + len(others))
    return Case(
        requests=[rng.choice([narrow, wide])] if index == "single" else requests,
        heads=(ratio * kv_heads, kv_heads),
        index=index,
        page_size=rng.choice([16, 16, 1, 3, 24, 64, 256]),
        layout=rng.choice(["NHD", "HND"]),
        views=rng.choice(["plain", "fused", "odd"]),
        margin=0 if index == "single" else rng.randint(0, 3),
        workspace=rng.choice([1, 1, 0.1, 0]),
        headroom=1 if index == "single" else rng.choice([1, 3]),
        batch_invariant=index != "single" and rng.random() < 0.15,
        with_lse=rng.random() < 0.7,
        seed=rng.randrange(1000),
    )


def draw_masks(rng, config):
    def either():
        return rng.random() < 0.5

    block = rng.choice([(1, 1), (3, 20), (16, 64), (128, 128)])
    masks = {
        "custom_mask": Custom(either(), rng.choice([torch.int32, torch.int64]), density=0.8),
        "tree_mask": Tree(either()),
        "item_mask": Items(either(), longest=rng.choice([4, 200])),
        "block_mask": Blocks(*block, checkered if either() else None),
    }
    return tuple(mask for name, mask in masks.items() if config[name])


def draw_options(rng, config):
    coarse, fine = [None, "number", "tensor", "head"], ["token", "token-all-heads"]
    return {
        "causal": rng.random() < 0.6,
        "hint": rng.random() < 0.6,
        "scale": rng.choice([None, 0.03]),
        "window_left": rng.choice([None, None, rng.randint(0, 70), rng.randint(0, 1500)]),
        "window_hint": rng.random() < 0.7,
        "soft_cap": rng.choice([1.5, 30.0]) if config["soft_cap"] else None,
        "alibi": config["alibi"] and rng.choice([True, "given"]),
        "sinks": rng.random() < 0.4,
        "rope": rng.choice([(1e4, 1.0), (5e5, 4.0)]) if config["rope"] else None,
        "positions": rng.choice([None, None, *POSITION_KINDS]),
        "masks": draw_masks(rng, config),
        "q_scale": rng.choice(coarse + fine),
        "k_scale": rng.choice(fine if config["key_scales"] else coarse),
        "v_scale": rng.choice(fine if config["value_scales"] else coarse),
        "out_scale": rng.choice(coarse + fine),
        "variant": variants.GAIN_AND_KEEP if config.get("variant") else None,
    }


def draw_case(rng, config):
    types = {name: value for name, value in config.items() if name.endswith(("dtype", "dim"))}
    if types["kv_dtype"] == "16-bit":
        types["kv_dtype"] = CACHE_OF_16_BITS.get(types["dtype"])
    return replace(draw_batch(rng), **types, **draw_options(rng, config))


def test_any_options_match_float64(target, config):
    rng = random.Random(repr(config))
    for _ in range(DRAWS_PER_CONFIG):
        drawn = draw_case(rng, config)
        exact_mask = replace(drawn, scores="zero", with_lse=True, alibi=drawn.alibi and "given")
        for case in (drawn, exact_mask):
            print(case)  # A failure's report shows these, and the last is the one that failed.
            check(target, case)
