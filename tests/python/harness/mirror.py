"""Runs a program that was written for PyTorch's CPU tensors on the simulator's kernels."""

from functools import partial

import torch

import pagewarp
from harness.targets import DriverTensor
from pagewarp import _native

OPERATIONS = {
    *("norm", "gated_activation", "quantize", "apply_rope", "sample"),
    *("scaled_gemm", "packed_gemm", "attention_plan"),
}


def send_calls_to(target, monkeypatch):
    """Each native call gets copies of its tensors on the target, which are then copied back.
    Returns the set that collects the names of the calls."""
    mirrors, names = {}, set()  # Nothing is freed, as a plan keeps addresses.
    native, plan, sample = _native.function, pagewarp.AttentionPlan, pagewarp.sample

    def place(tensor, used):
        host = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        if (address := host.data_ptr()) not in mirrors:
            mirrors[address] = host, target.put(host)
        used.add(address)
        elements = mirrors[address][1].alias.view(tensor.dtype)
        alias = elements.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
        return DriverTensor(alias, target.index)

    def call(function, *arguments):
        used = set()
        placed = [place(each, used) if torch.is_tensor(each) else each for each in arguments]
        for host, mirror in map(mirrors.get, used):
            target.write(mirror, host)
        result = function(*placed)
        for host, mirror in map(mirrors.get, used):
            host.copy_(target.get(mirror))
        return result

    def make_plan(*arguments):
        parts = native("attention_plan")(*arguments)
        return [partial(call, part) if callable(part) else part for part in parts]

    def function(name):
        if name not in OPERATIONS:
            return native(name)
        names.add(name)
        return make_plan if name == "attention_plan" else partial(call, native(name))

    def plan_on_target(*, device, **spec):
        size = pagewarp.attention_workspace_size(device=target.device, **spec).preferred
        return plan(device=target.device, workspace=target.poisoned_bytes(size), **spec)

    def sample_on_target(scores, **options):
        size = pagewarp.sampling_workspace_bytes(*scores.shape, device=target.device)
        return sample(scores, workspace=torch.empty(size, dtype=torch.uint8), **options)

    monkeypatch.setattr(_native, "function", function)
    monkeypatch.setattr(pagewarp, "AttentionPlan", plan_on_target)
    monkeypatch.setattr(pagewarp, "sample", sample_on_target)
    return names
