"""The files that make up a checkpoint: one, those that an index names, or those in a folder."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import existing_file, read_text

# A model's folder often holds the same weights in several formats. The first one found is read.
_PATTERNS = ("*.safetensors.index.json", "*.safetensors", "*.index.json", "pytorch_model*.bin")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".npz")


@dataclass(frozen=True)
class Checkpoint:
    shards: list[Path]
    # Set unless the checkpoint is one file. A copy of it gets the `companions` too.
    folder: Path | None = None
    companions: list[Path] = field(default_factory=list)
    # Other checkpoints in the folder.
    passed_over: list[Path] = field(default_factory=list)


def find_checkpoint(path: Path) -> Checkpoint:
    if not path.is_dir():
        if existing_file(path, "checkpoint").suffix.lower() == ".json":
            return Checkpoint(_indexed(path), path.parent, [path])
        return Checkpoint([path])
    files = sorted(file for file in path.iterdir() if file.is_file())
    weights = [f for f in files if f.name.endswith((*_SUFFIXES, ".safetensors", ".index.json"))]
    matches = ([file for file in weights if file.match(pattern)] for pattern in _PATTERNS)
    chosen = next(filter(None, matches), weights)
    if not chosen:
        raise TorchmedicError(f"the folder '{path}' holds no checkpoint", "name the file itself")
    indexes = [file for file in chosen if file.suffix == ".json"]
    shards = sorted({shard for index in indexes for shard in _indexed(index)}) or chosen
    others = [file for file in files if file not in weights]
    unread = [file for file in weights if file not in shards and file not in indexes]
    return Checkpoint(shards, path, indexes + others, unread)


def _indexed(index: Path) -> list[Path]:
    try:
        names = sorted(map(Path, set(json.loads(read_text(index, "index"))["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError):
        names = []
    if not names:
        raise TorchmedicError(
            f"'{index}' is not the index of a sharded checkpoint: it has no weight_map of files",
            "give model.safetensors.index.json, or its folder",
        )
    for name in names:
        if name.is_absolute() or ".." in name.parts:
            raise TorchmedicError(
                f"index '{index}' names '{name}', which is outside its folder",
                "scan that file by itself",
            )
    return [existing_file(index.parent / name, "shard") for name in names]
