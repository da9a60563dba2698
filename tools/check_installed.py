"""Checks attention in the pagewarp that is installed under a folder. It needs only NumPy."""

import platform
import sys
from pathlib import Path

import numpy as np

import pagewarp


def main(folder: Path) -> None:
    if not Path(pagewarp.__file__).is_relative_to(folder):
        sys.exit(f"pagewarp came from {pagewarp.__file__}, which is not under {folder}")
    q, k, v = np.random.default_rng(0).standard_normal((3, 50, 2, 64)).astype(np.float16)
    out = pagewarp.attention(q, k, v, causal=True)

    weights = np.tril(np.exp(np.einsum("qhd,khd->hqk", q.astype(float), k) / 64**0.5))
    exact = np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)
    error = (np.linalg.norm(out - exact, axis=-1) / np.linalg.norm(exact, axis=-1)).max()
    print(f"Python {platform.python_version()}: the worst row has a relative error of {error:.5f}")
    if not error < 0.001:
        sys.exit("the result is wrong")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
