"""A model's files. Each is downloaded only when it is needed, so a refusal costs little."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import torch
from huggingface_hub import errors

from engine import EngineError
from engine.config import HEAD, parse_config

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

    def open_weights(self) -> dict[str, torch.Tensor]:
        """By name. They are mapped from their files, so checking them reads none of their data."""
        tensors: dict[str, torch.Tensor] = {}
        for path in [single] if (single := self._fetch(SINGLE)) else self._fetch_shards():
            try:
                tensors |= safetensors.torch.load_file(path)
            except (OSError, safetensors.SafetensorError) as error:
                raise EngineError(f"{path} cannot be read: {error}") from error
        for name, shape in self.config.shapes(with_head=HEAD in tensors).items():
            if name not in tensors:
                raise EngineError(f"the tensor {name} is missing from {self.name}")
            if (dtype := tensors[name].dtype) not in (torch.bfloat16, torch.float16, torch.float32):
                raise EngineError(f"{name} is {dtype}; it must be bfloat16, float16 or float32")
            if (found := tuple(tensors[name].shape)) != shape:
                raise EngineError(f"{name} has shape {found}; config.json makes it {shape}")
        return tensors

    def _fetch_shards(self) -> Iterator[Path]:
        if (index := self._read_json(INDEX)) is None:
            raise EngineError(f"{self.name} has neither {SINGLE} nor {INDEX}")
        shard_of = index.get("weight_map")
        for name in self.config.shapes():
            if not (isinstance(shard_of, dict) and isinstance(shard_of.get(name), str)):
                raise EngineError(f"the tensor {name} is missing from {INDEX}")
        for shard in sorted(set(map(str, index["weight_map"].values()))):
            if (path := self._fetch(shard)) is None:
                raise EngineError(f"{self.name} has no {shard}, which {INDEX} names")
            yield path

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
