"""Lengths, layouts and options drawn together, from a fixed seed."""

import torch
from harness.batch import Case
from harness.step import check
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

DRAWS = {"cpu": 300, "sim": 14, "gpu": 40}
# Only the CPU has no compile to pay for; the other tests have compiled these.
COMPILED_SHAPES = [(torch.bfloat16, 128), (torch.float16, 128), (torch.bfloat16, 64)]
ALL_SHAPES = [(dtype, d) for dtype in (torch.bfloat16, torch.float16) for d in range(32, 257, 8)]


def lengths(largest):
    edges = [n + step for n in (1, 16, 64, 128, 256) for step in (-1, 0, 1) if n + step <= largest]
    return st.sampled_from(edges) | st.integers(0, largest)


@st.composite
def cases(draw, shapes):
    dtype, head_dim = draw(st.sampled_from(shapes))
    ratio, kv_heads = draw(st.sampled_from([1, 2, 3, 4, 7, 16])), draw(st.integers(1, 3))
    request = st.tuples(st.integers(0, 4), lengths(1500)) | st.tuples(
        lengths(260 // ratio), lengths(400)
    )
    requests = st.lists(request, min_size=1, max_size=6)
    return Case(
        requests=draw(requests.filter(lambda batch: any(queries for queries, _ in batch))),
        heads=(ratio * kv_heads, kv_heads),
        head_dim=head_dim,
        dtype=dtype,
        index=draw(st.sampled_from(["lists", "table", "ragged"])),
        page_size=draw(st.sampled_from([16, 1, 3, 8, 24, 64, 256])),
        layout=draw(st.sampled_from(["NHD", "HND"])),
        views=draw(st.sampled_from(["plain", "fused", "odd"])),
        margin=draw(st.integers(0, 3)),
        scores=draw(st.sampled_from(["normal", "zero", "rising"])),
        causal=draw(st.booleans()),
        hint=draw(st.booleans()),
        scale=draw(st.sampled_from([None, 0.02, 0.25])),
        with_lse=draw(st.booleans()),
        workspace=draw(st.sampled_from([1, 0, 0.1])),
        headroom=draw(st.sampled_from([1, 3])),
        seed=draw(st.integers(0, 99)),
    )


def test_any_batch_matches_float64(target, pytestconfig):
    name = pytestconfig.getoption("target")

    @seed(0)
    @settings(
        max_examples=DRAWS[name],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        # Shrinking takes hundreds of runs, which only the CPU can afford.
        phases=[Phase.generate, Phase.shrink] if name == "cpu" else [Phase.generate],
    )
    @given(cases(ALL_SHAPES if name == "cpu" else COMPILED_SHAPES))
    def matches(case):
        check(target, case)

    matches()
