"""Lists the kernels of sampling, with no GPU. `kind` is "logits" or "probs"."""

from __future__ import annotations

from pagewarp._compile import Kernel, _listed


def score_kernels(arch: int, dtype: str, kind: str) -> list[Kernel]:
    """Of `sample` and `filter_scores`, which share one."""
    hooks = ("sample_kernels", "filter_scores_kernels")
    return list(dict.fromkeys(k for hook in hooks for k in _listed(hook, arch, None, dtype, kind)))


def draft_kernels(arch: int, dtype: str) -> list[Kernel]:
    return _listed("verify_drafts_kernels", arch, None, dtype)
