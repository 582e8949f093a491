"""The files that make up a checkpoint: one, those that an index names, or those in a folder."""

import json
import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import MAX_TEXT_BYTES, check_size, existing_file

# A model's folder often holds the same weights in several formats. The first one found is read.
_PATTERNS = ("*.safetensors.index.json", "*.safetensors", "*.index.json", "pytorch_model*.bin")
WEIGHT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".npz", ".safetensors", ".index.json")


@dataclass(frozen=True)
class Checkpoint:
    shards: list[Path]
    # Set unless the checkpoint is one file. A copy of it gets the `indexes` and `companions` too.
    folder: Path | None = None
    indexes: list[Path] = field(default_factory=list)
    companions: list[Path] = field(default_factory=list)
    # Other checkpoints in the folder.
    passed_over: list[Path] = field(default_factory=list)

    @property
    def files(self) -> list[Path]:
        """Those that reading it needs: the shards, and their indexes."""
        return self.shards + self.indexes


def find_checkpoint(path: Path, what: str = "checkpoint", limit: float = math.inf) -> Checkpoint:
    """Its shards hold at most `limit` bytes together."""
    checkpoint = _find(path, what)
    size = sum(existing_file(shard, what).stat().st_size for shard in checkpoint.shards)
    check_size(path, what, size, limit)
    return checkpoint


def _find(path: Path, what: str) -> Checkpoint:
    if not path.is_dir():
        if existing_file(path, what).suffix.lower() == ".json":
            return Checkpoint(_indexed(path), path.parent, [path])
        return Checkpoint([path])
    try:
        files = sorted(file for file in path.iterdir() if file.is_file())
    except OSError as error:
        raise TorchmedicError(f"cannot read {what} '{path}': {error.strerror}") from None
    weights = [f for f in files if f.name.endswith(WEIGHT_SUFFIXES)]
    matches = ([file for file in weights if file.match(pattern)] for pattern in _PATTERNS)
    chosen = next(filter(None, matches), weights)
    if not chosen:
        raise TorchmedicError(
            f"{what} '{path}' is a folder with no checkpoint", "name the file itself"
        )
    indexes = [file for file in chosen if file.suffix == ".json"]
    shards = sorted({shard for index in indexes for shard in _indexed(index)}) or _complete(chosen)
    others = [file for file in files if file not in weights]
    unread = [file for file in weights if file not in shards and file not in indexes]
    return Checkpoint(shards, path, indexes, others, unread)


def _complete(shards: list[Path]) -> list[Path]:
    """Without an index, a name such as model-00001-of-00003 still tells that a shard is missing."""
    for shard in shards:
        if numbered := re.fullmatch(r"(.*-)(\d+)(-of-(\d+)\..*)", shard.name):
            stem, _, rest, total = numbered.groups()
            found = sum(s.name.startswith(stem) and s.name.endswith(rest) for s in shards)
            if found < int(total):
                raise TorchmedicError(
                    f"'{shard.parent}' has {found} of the {int(total)} shards {stem}*{rest}",
                    "download or copy the others",
                )
    return shards


def _indexed(index: Path) -> list[Path]:
    raw = existing_file(index, "index", MAX_TEXT_BYTES).read_bytes()
    try:
        names = sorted(map(Path, set(json.loads(raw)["weight_map"].values())))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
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
                "put each shard beside the index",
            )
    return [existing_file(index.parent / name, "shard") for name in names]
