"""The batches that every type and option is tried on, and the configs that tests share.

Each set of types, head sizes and features (src/attention/kernels/features.h) is a compile of its
own, so a test takes one of those below wherever it can. The window, sinks, positions and scales
coarser than a token cost none.
"""

import pytest
import torch

from harness.case import E4M3, Case, cases
from harness.masks import Blocks, Custom, Items, Tree

# A request of up to 16 packed rows goes to the narrow kernel. These batches have both kinds.
UNSPLIT = Case([(1, 200), (70, 70), (3, 129), (1, 1), (40, 275)], workspace=0)
SPLIT = Case([(3, 2500), (1, 30), (20, 2100)], heads=(2, 1))

in_every_form = cases(
    pages_of_16=UNSPLIT,
    pages_of_1=Case([(2, 150), (33, 190)], index="table", page_size=1, layout="HND"),
    ragged_not_causal=Case([(4, 90), (35, 140), (9, 5)], index="ragged", causal=False, margin=3),
    split=SPLIT,
    single_narrow_split=Case([(4, 2200)], heads=(3, 1), index="single"),
    single_wide=Case([(50, 210)], heads=(3, 1), index="single", views="odd"),
)

FP8_CACHE = {"kv_dtype": E4M3}
FULL_FP8 = {"dtype": E4M3}
TOKEN_SCALES = {"q_scale": "token", "k_scale": "token", "v_scale": "token"}
ALL_MASKS = {
    "masks": (Custom(packed=True, density=0.9), Tree(), Items(), Blocks()),
}
EVERYTHING = {
    "dtype": torch.float16,
    **FP8_CACHE,
    **TOKEN_SCALES,
    **ALL_MASKS,
    "out_scale": "head",
    "window_left": 1500,
    "soft_cap": 2.0,
    "alibi": "given",
    "sinks": True,
    "rope": (1e4, 1.0),
    "positions": "both",
}


def with_options(**named):
    """Runs a test once for each keyword, with its value, a dict of Case's fields, as `options`."""
    return pytest.mark.parametrize("options", named.values(), ids=list(named))
