"""A scene's tensors on a target, placed so that a stray access shows."""

import torch

from harness.targets import DriverTarget

GUARD_BYTES = 4096
_ALIGNMENT = 256
# NaN in every float type, so a stray read spoils a result. No kernel writes it, unlike -1 or 0xFF.
_GUARD_WORD = (0xFF, 0x7F, 0xFF, 0xFF)


def bytes_of(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8)


def same_bits(first, second):
    return bytes_of(first).numpy().tobytes() == bytes_of(second).numpy().tobytes()


def _repeated(pattern, count):
    return pattern.repeat(-(-count // len(pattern)))[:count]


def stage_for(target, scene):
    kind = Allocations if isinstance(target, DriverTarget) else Arena
    return kind(target, scene.tensors, scene.workspace_bytes(target.device))


class Arena:
    """One PyTorch buffer, with a guard on each side of every tensor. The workspace comes last, so
    that the rest moves in one copy. `on` has the placed tensors."""

    def __init__(self, target, tensors, workspace_bytes):
        self._likes, self._starts, end = tensors, {}, GUARD_BYTES
        for name, tensor in tensors.items():
            self._starts[name] = end
            end += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT + GUARD_BYTES
        word = torch.tensor(_GUARD_WORD, dtype=torch.uint8)
        self._image, self._last_guard = _repeated(word, end), _repeated(word, GUARD_BYTES)
        whole = torch.zeros(
            end + workspace_bytes + GUARD_BYTES, dtype=torch.uint8, device=target.device
        )
        self.memory, workspace, self._tail = whole.split([end, workspace_bytes, GUARD_BYTES])
        self._tail.copy_(self._last_guard)
        self.on = self._views(self.memory) | {"workspace": workspace if workspace_bytes else None}
        self.load(tensors)

    def load(self, tensors):
        for name, tensor in tensors.items():
            self._part(self._image, name).copy_(bytes_of(tensor))
        self.memory.copy_(self._image)

    def overwrite_workspace(self, pattern, count=None):
        part = self.on["workspace"][:count]
        part.copy_(_repeated(pattern.to(part.device), len(part)))

    def read(self):
        """The tensors, once every guard is found whole."""
        seen = torch.cat([self.memory, self._tail]).cpu()
        ends = [self._starts[name] + like.nbytes for name, like in self._likes.items()]
        starts = [*self._starts.values(), len(self._image)]
        for after, begin, end in zip(["the start", *self._likes], [0, *ends], starts, strict=True):
            assert same_bits(seen[begin:end], self._image[begin:end]), f"guard after {after}"
        assert same_bits(seen[-GUARD_BYTES:], self._last_guard), "guard after the workspace"
        return self._views(seen)

    def _part(self, memory, name):
        return memory.narrow(0, self._starts[name], self._likes[name].nbytes)

    def _views(self, memory):
        return {
            name: self._part(memory, name).view(like.dtype).view(like.shape)
            for name, like in self._likes.items()
        }


class Allocations:
    """Each tensor is an allocation of its own. The simulator and compute-sanitizer bound every
    access by those, loads too, which guards inside them would only blunt."""

    def __init__(self, target, tensors, workspace_bytes):
        self._target, self._names = target, list(tensors)
        self.on = {name: target.put(tensor.clone()) for name, tensor in tensors.items()}
        self.on["workspace"] = target.poisoned_bytes(workspace_bytes) if workspace_bytes else None

    def load(self, tensors):
        for name, tensor in tensors.items():
            self._target.write(self.on[name], tensor.clone())

    def overwrite_workspace(self, pattern, count=None):
        workspace = self.on["workspace"]
        self._target.write(workspace, _repeated(pattern, count or workspace.shape[0]).clone())

    def read(self):
        # A tensor of under 16 bytes comes back with the rest of its allocation.
        return {name: self._target.get(self.on[name]).clone() for name in self._names}
