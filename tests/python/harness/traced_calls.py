"""A process to trace: `python -m harness.traced_calls cpu`, or a CUDA driver's path for "cpu"."""

import sys

import torch

import pagewarp
from harness.targets import DriverTarget, TorchTarget

SECRET = 1237  # A length that only the content of a tensor holds.
HEADS = {"query_heads": 4, "kv_heads": 2, "head_dim": 32, "dtype": "bfloat16"}
DECODE = HEADS | {"page_size": 16, "max_requests": 2, "max_query_tokens": 2, "max_query_len": 1}


def main(driver):
    on_cpu = driver == "cpu"
    target = TorchTarget("cpu") if on_cpu else DriverTarget(driver)

    def ones(*shape, dtype=torch.bfloat16):
        return target.put(torch.ones(shape, dtype=dtype))

    def ints(values):
        return target.put(torch.tensor(values, dtype=torch.int32))

    place = {"device": target.device, "workspace": target.poisoned_bytes(8 << 20)}
    q, out, k, v = ones(2, 4, 32), ones(2, 4, 32), ones(90, 16, 2, 32), ones(90, 16, 2, 32)
    own = pagewarp.PageLists(ints([0, 1, 4]), ints([5, 6, 7, 8]), ints([3, 9]))
    table = pagewarp.BlockTable(ints([[0] * 80] * 2), ints([SECRET if on_cpu else 20, 5]))
    starts = ints([0, 1, 2])

    plan = pagewarp.AttentionPlan(**DECODE, **place)
    for index in (own, table):
        plan.schedule(starts, index)
        for _ in range(2):
            plan.run(q, k, v, causal=True, soft_cap=30.5, window_left=99, out=out)
    if not on_cpu:
        source = '// A "gain".\nfloat score(float score, Place at) { return score * gain; }'
        variant = pagewarp.Variant(source, scalars={"gain": "float32"})
        plan.run(q, k, v, variant=variant, variant_args={"gain": 2.0}, out=out)

    single = ones(1, 4, 32), ones(40, 2, 32), ones(40, 2, 32)
    pagewarp.attention(*single, out=ones(1, 4, 32), workspace=place["workspace"])

    cascade = pagewarp.CascadePlan(**DECODE, levels=2, **place)
    shared = pagewarp.PageLists(ints([0, 2]), ints([0, 1]), ints([16]))
    cascade.schedule([(ints([0, 2]), shared), (starts, own)])
    cascade.run(q, k, v, causal=True, out=out)

    lses = [ones(2, 4, dtype=torch.float32) for _ in range(3)]
    pagewarp.merge_states([q, ones(2, 4, 32)], lses[:2], out=out, lse=lses[2])
    pagewarp.append_kv(ones(3, 2, 32), ones(3, 2, 32), k, v, ints([SECRET, 1, 2]))


if __name__ == "__main__":
    main(sys.argv[1])
