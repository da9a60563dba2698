"""Context-parallel attention on `torch.distributed`.

Of W ranks, rank p % W holds the token at position p of every request, as token p // W of that
request in its own paged cache. Importing this package imports PyTorch.
"""

from pagewarp.distributed._decode import DecodePlan
from pagewarp.distributed._prefill import PrefillPlan
from pagewarp.distributed._shares import Share, share_len

__all__ = ["DecodePlan", "PrefillPlan", "Share", "share_len"]
