"""A model's files. Each is downloaded only when it is needed, so a refusal costs little."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch
from huggingface_hub import errors

from engine import EngineError
from engine.config import parse_config

Tensors = Callable[[str], torch.Tensor]  # Gives a tensor by its name in a checkpoint.

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Checkpoint:
    """`name` is a folder, or else a model on the Hugging Face hub."""

    def __init__(self, name: str) -> None:
        self.name = name
        stored = self._read_json("config.json")
        if stored is None:
            raise EngineError(f"{name} has no config.json")
        self.config = parse_config(stored)
        self.stop_tokens: set[int] = set()
        for settings in (stored, self._read_json("generation_config.json") or {}):
            ids = settings.get("eos_token_id")
            self.stop_tokens.update([ids] if isinstance(ids, int) else ids or ())

    def open_weights(self) -> Tensors:
        """Checks every tensor's name, shape and type before any is read."""
        shapes = self.config.shapes()
        if single := self._fetch(SINGLE):
            paths = dict.fromkeys(shapes, single)
        else:
            paths = self._fetch_shards(list(shapes))
        files = {path: _open(path) for path in set(paths.values())}
        held = {path: set(file.keys()) for path, file in files.items()}
        for name, shape in shapes.items():
            if name not in held[paths[name]]:
                raise EngineError(f"the tensor {name} is missing from {paths[name].name}")
            header = files[paths[name]].get_slice(name)
            if (dtype := header.get_dtype()) not in ("BF16", "F16", "F32"):
                raise EngineError(f"{name} is {dtype}; the engine reads only BF16, F16 and F32")
            if (found := tuple(header.get_shape())) != shape:
                raise EngineError(f"{name} has shape {found}; config.json makes it {shape}")
        return lambda name: files[paths[name]].get_tensor(name)

    def _fetch_shards(self, names: list[str]) -> dict[str, Path]:
        index = self._read_json(INDEX)
        if index is None:
            raise EngineError(f"{self.name} has neither {SINGLE} nor {INDEX}")
        shard_of = index.get("weight_map", {})
        if missing := [name for name in names if name not in shard_of]:
            raise EngineError(f"the tensor {missing[0]} is missing from {INDEX}")
        paths = {}
        for shard in sorted({shard_of[name] for name in names}):
            if (path := self._fetch(shard)) is None:
                raise EngineError(f"{self.name} has no {shard}, which {INDEX} names")
            paths[shard] = path
        return {name: paths[shard_of[name]] for name in names}

    def _read_json(self, file: str) -> dict[str, Any] | None:
        if (path := self._fetch(file)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError) as error:
            raise EngineError(f"{path} cannot be read as JSON: {error}") from error
        if not isinstance(content, dict):
            raise EngineError(f"{path} must hold a JSON object")
        return content

    def _fetch(self, file: str) -> Path | None:
        """None if the model has no such file."""
        if Path(self.name).is_dir():
            path = Path(self.name, file)
            return path if path.is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except errors.GatedRepoError as error:
            reason = f"{self.name} is gated; ask for access on the hub, then run `hf auth login`"
            raise EngineError(reason) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            reason = f"{self.name} is neither a folder nor a model that you can see on the hub"
            raise EngineError(reason) from error
        except errors.LocalEntryNotFoundError as error:
            if file in ("generation_config.json", SINGLE):  # Offline, they may just not exist.
                return None
            reason = f"{self.name} is no folder, and the hub cannot be reached for its {file}"
            raise EngineError(reason) from error
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # The client passes on those of its HTTP library.
            raise EngineError(f"{file} of {self.name} cannot be downloaded: {error}") from error


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise EngineError(f"{path} cannot be read: {error}") from error
