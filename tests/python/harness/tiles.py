"""Tiles of the Hopper products, forced on a product whose blocks each take several splits."""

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

    def split_in_waves(self, request):
        """Forces the tile. Returns tokens, channels and the bytes of the partial sums."""
        if request.config.getoption("target") == "gpu":
            sms = torch.cuda.get_device_properties(0).multi_processor_count
        else:
            sms = int(os.environ.get("PAGEWARP_SIM_SMS", "4"))
        fields = asdict(self) | {"splits": SPLITS}
        tune = ",".join(f"gemm.{name}={value}" for name, value in fields.items())
        request.getfixturevalue("monkeypatch").setenv("PAGEWARP_TUNE", tune)

        rows = 64 * self.warpgroups * self.slabs
        height, width = (rows, self.columns) if self.token_rows else (self.columns, rows)
        token_tiles = 1 if height <= 64 else 2
        tokens = height - 3 if token_tiles == 1 else height + 5
        # The last tile, of eight channels, is more than one wave holds.
        channels = width * max(sms * self.blocks_per_sm // (SPLITS * token_tiles), 2) + 8
        return tokens, channels, 4 * SPLITS * tokens * channels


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
