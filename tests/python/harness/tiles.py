"""Tiles of the Hopper products, forced on a product whose depth is split."""

import os
from dataclasses import asdict, astuple, dataclass

import pytest
import torch

SPLITS = 3


@dataclass(frozen=True)
class Tile:
    slabs: int
    columns: int
    cluster: int = 1
    warpgroups: int = 2
    token_rows: int = 0
    blocks_per_sm: int = 1

    def __str__(self):
        return "-".join(map(str, astuple(self)))

    def each_split(self, request):
        """Forces the tile, with each way to split a product in turn.

        Yields tokens, channels, and the bytes of workspace that the partial sums take.
        """
        if request.config.getoption("target") == "gpu":
            sms = torch.cuda.get_device_properties(0).multi_processor_count
        else:
            sms = int(os.environ.get("PAGEWARP_SIM_SMS", "4"))
        rows = 64 * self.warpgroups * self.slabs
        height, width = (rows, self.columns) if self.token_rows else (self.columns, rows)
        token_tiles = 1 if height <= 64 else 2
        tokens = height - 3 if token_tiles == 1 else height + 5
        # The last tile, of eight channels, is more than one wave holds.
        channels = width * max(sms * self.blocks_per_sm // (SPLITS * token_tiles), 2) + 8
        tiles = token_tiles * -(-channels // (width * self.cluster))
        tile_bytes = (
            4 * self.cluster * width * min(height, tokens // token_tiles + 8 * self.cluster)
        )

        def force(**splits):
            tune = ",".join(f"gemm.{name}={n}" for name, n in (asdict(self) | splits).items())
            request.getfixturevalue("monkeypatch").setenv("PAGEWARP_TUNE", tune)

        for whole_tiles in 0, tiles // 2:
            force(splits=SPLITS, whole_tiles=whole_tiles)
            yield tokens, channels, SPLITS * (tiles - whole_tiles) * tile_bytes
        if self.cluster == 1:
            force(splits=SPLITS, sums_in_cluster=1)
            yield tokens, channels, 0


def each_tile(first, *others):
    """Each tile is a compile, so the simulator takes the others only with `--full`."""
    sampled = pytest.mark.skipif(
        "config.getoption('target') == 'sim' and not config.getoption('full')",
        reason="needs --full",
    )
    tiles = [first, *(pytest.param(tile, marks=sampled) for tile in others)]

    def decorate(test):
        test = pytest.mark.parametrize("tile", tiles, ids=str)(test)
        return pytest.mark.only("sim", "gpu")(pytest.mark.kernel_sets("hopper")(test))

    return decorate
