"""A tiny call of every kernel, for the corrupt calls, the soak and compute-sanitizer."""

from functools import partial

from harness.scenes import attention, picks, products, sampling, unindexed, writers
from harness.scenes.base import E4M3, I32, I64

# By family, what makes each scene.
INDEXED = {
    "attention": {
        "lists": partial(attention.Attention, "lists", 16),
        "fp8-table": partial(attention.Attention, "table", 3, E4M3),
        "ragged": partial(attention.Positioned, "ragged", 1, "first_query"),
        "positions": partial(attention.Positioned, "table", 16, "queries"),
        "masks": attention.Masked,
        "invariant": partial(attention.Attention, "table", 16, batch_invariant=True),
    },
    "cascade": {"two-levels": attention.Cascade},
    "mla": {
        "table": partial(attention.DenseMla, "table", 64),
        "fp8-lists": partial(attention.DenseMla, "lists", 3, E4M3),
        "sparse": attention.SparseMla,
    },
    "indexer": {
        "mxfp4": partial(picks.PagedIndexer, fp4=True),
        "ragged": picks.RaggedIndexer,
        "select": picks.IndexerSelect,
    },
    "top_k": {
        "table": partial(picks.TopK, 5, 301, table=True),
        "long": partial(picks.TopK, 2, 9001, table=False),
    },
    "kv_cache": {
        "kv": writers.AppendKv,
        "mla": writers.AppendMla,
        "indexer": writers.AppendIndexer,
    },
    "rope": {"append": writers.RopeAndAppend, "requests": writers.RopeOfRequests},
    "sampling": {
        "sample": sampling.Sample,
        "filter": sampling.FilterScores,
        "drafts": sampling.VerifyDrafts,
    },
    "packed": {
        "act-order": products.ActOrder,
        "sparse-fp8": partial(products.TwoOfFour, "fp8"),
        "sparse-int4": partial(products.TwoOfFour, "int4"),
    },
    "moe": {
        "plain": partial(products.Experts, "plain", I32, mapped=True),
        "fp8": partial(products.Experts, "fp8", I64, mapped=False),
        "int4": partial(products.Experts, "int4", I64, mapped=True),
    },
}
FAMILIES = INDEXED | {
    "gemm": {
        "split": partial(unindexed.ScaledGemm, "fp8", 13, 8, 9232),
        "int8": partial(unindexed.ScaledGemm, "int8", 13, 136, 400),
        "block-clusters": partial(unindexed.ScaledGemm, "block", 261, 136, 272),
    },
    "rows": {"norm": unindexed.Norm, "merge": unindexed.Merge, "route": unindexed.Route},
}


def by_name(families):
    return {
        f"{family}-{name}": make
        for family, scenes in families.items()
        for name, make in scenes.items()
    }
