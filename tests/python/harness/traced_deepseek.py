"""A process to trace, like traced_calls.py, for MLA, the indexer and top-k."""

import sys

import torch

import pagewarp
from harness import indexer
from harness.targets import DriverTarget, TorchTarget

SECRET = 237  # A length that only the content of a tensor holds.


def main(driver):
    target = TorchTarget("cpu") if driver == "cpu" else DriverTarget(driver)

    def zeros(*shape, dtype=torch.bfloat16):
        return target.put(torch.zeros(shape, dtype=dtype))

    def ints(values):
        return target.put(indexer.ints(values))

    workspace, slots = target.poisoned_bytes(40 << 20), ints([SECRET, 1, 2])
    q, out = zeros(2, 4, 576), zeros(2, 4, 512)
    cache, records = zeros(9, 32, 576), zeros(9, 32, 656, dtype=torch.uint8)
    pagewarp.append_mla(zeros(3, 576), records, slots)
    sizes = {"heads": 4, "page_size": 32, "max_requests": 2, "max_query_tokens": 2}
    plan = pagewarp.MlaPlan(**sizes, dtype="bfloat16", device=target.device, workspace=workspace)
    plan.schedule(ints([0, 1, 2]), pagewarp.BlockTable(ints([[0] * 8] * 2), ints([SECRET, 5])))
    for _ in range(2):
        plan.run(q, cache, scale=0.1, out=out)
    pagewarp.sparse_mla(
        q, records, ints([[SECRET, -1, 4]] * 2), scale=0.1, out=out, workspace=workspace
    )

    pagewarp.append_indexer(zeros(3, 128), zeros(9, 32, 68, dtype=torch.uint8), slots)
    paged = indexer.paged([SECRET, 9], indexer.Format(heads=32), tokens=2).arguments(target)
    pagewarp.indexer_schedule(paged["keys"].lengths, out=zeros(3, 2, dtype=torch.int32))
    pagewarp.indexer_select(**paged, k=5, out=zeros(4, 5, dtype=torch.int32), workspace=workspace)
    ragged = indexer.ragged([(0, 7)] * 3, 70, indexer.Format(fp4=True, heads=32)).arguments(target)
    pagewarp.indexer_logits(**ragged, out=zeros(3, 70))
    pagewarp.top_k(zeros(2, 300), 4, lengths=ints([SECRET, 1]), out=zeros(2, 4, dtype=torch.int32))


if __name__ == "__main__":
    main(sys.argv[1])
