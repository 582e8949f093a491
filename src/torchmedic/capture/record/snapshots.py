"""Saves each model of the program once, whichever of its processes meets it first."""

import copy
import hashlib
import sys
import time
import weakref
from collections import Counter, OrderedDict
from pathlib import Path

import torch
from torch import Tensor, nn

from torchmedic.capture.record import pickling
from torchmedic.capture.record.log import append
from torchmedic.capture.record.samples import Room
from torchmedic.records.recording import CALLS_LOG, NO_ROOM, SavedModel
from torchmedic.runtime.identity import Identity, identify
from torchmedic.runtime.structure import structure_hash

# A program may warm a model up before it loads the weights, or hold an ensemble of one structure.
_MOST_STATES = 3
_FINGERPRINT_VALUES = 8

_State = list[tuple[int, torch.dtype, int]]


def weights_state(model: nn.Module) -> _State:
    """Changes when a parameter is replaced, converted or written to."""
    return [
        (w.data_ptr() if _is_plain(w) else id(w), w.dtype, 0 if w.is_inference() else w._version)
        for w in model.parameters()
    ]


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.layout == torch.strided and weight.is_cpu


def fingerprint(model: nn.Module, identity: Identity) -> str:
    """The same in every process that has loaded the same weights."""
    values = [_some_values(weight) for weight in model.parameters()]
    return hashlib.sha256(repr((identity, model.training, values)).encode()).hexdigest()[:16]


def _some_values(weight: Tensor) -> list[float]:
    if not _is_plain(weight):
        return []
    flat = weight.detach().reshape(-1)
    return flat[:: len(flat) // _FINGERPRINT_VALUES + 1].tolist()


def _without_hooks(model: nn.Module) -> nn.Module:
    bare = copy.copy(model)
    bare._forward_hooks, bare._forward_pre_hooks = OrderedDict(), OrderedDict()
    return bare


class Snapshots:
    def __init__(self, folder: Path, room: Room, costs: dict[Identity, float]) -> None:
        self._folder, self._room, self._costs = folder, room, costs
        # By a model's id, its mode and `bare`: its state when it was last saved, and the file.
        self._latest: dict[tuple[int, bool, bool], tuple[_State, str]] = {}
        # The files that this process has written.
        self._written: dict[Path, Identity] = {}
        self._states: Counter[tuple[Identity, bool]] = Counter()
        # The time that writing models has taken.
        self.seconds = 0.0

    def file_of(self, model: nn.Module, identity: Identity, bare: bool) -> tuple[str, bool] | None:
        """The file that holds the model, and whether that is exactly as it is now.

        A `bare` one lacks its own hooks. None if no more states are saved. Raises if the model
        cannot be saved.
        """
        key, state = (id(model), model.training, bare), weights_state(model)
        if key in self._latest:
            saved, file = self._latest[key]
            if (saved == state or model.training) and Path(file).exists():
                return file, saved == state
        if identify(model) != identity:  # The program has only just changed it.
            return None
        path = self._folder / f"{fingerprint(model, identity)}.model"
        path = path.with_stem(f"{path.stem}-bare") if bare else path
        if not path.exists():
            if self._states[identity, model.training] >= _MOST_STATES:
                return None
            self._make_room(model, identity)
            self._states[identity, model.training] += 1
            self._save(_without_hooks(model) if bare else model, path)
            self._written[path] = identity
        if key not in self._latest:
            weakref.finalize(model, self._latest.pop, key, None)
        self._latest[key] = state, str(path)
        return str(path), True

    def _make_room(self, model: nn.Module, identity: Identity) -> None:
        """Where the room is short, models that have taken less time than this one give way."""
        weights = (*model.parameters(), *model.buffers())
        size = sum(weight.numel() * weight.element_size() for weight in weights)
        if size <= self._room.bytes:
            return
        costs = {path: self._costs[other] for path, other in self._written.items()}
        cheaper = [path for path in costs if costs[path] < self._costs[identity]]
        if size > self._room.bytes + sum(path.stat().st_size for path in cheaper):
            raise pickling.TooLarge(NO_ROOM)
        for path in sorted(cheaper, key=costs.__getitem__):
            if size > self._room.bytes:
                self._room.bytes += path.stat().st_size
                del self._written[path]
                path.unlink()

    def _save(self, model: nn.Module, path: Path) -> None:
        start = time.monotonic()
        try:
            path.touch(exist_ok=False)
        except FileExistsError:  # Another process is saving it.
            return
        try:
            pickling.save(model, path, self._room.bytes)
            self._room.bytes -= path.stat().st_size
        except BaseException as error:
            path.unlink()
            if isinstance(error, pickling.TooLarge):
                raise pickling.TooLarge(NO_ROOM) from None
            raise
        where = sys.executable, str(Path.cwd()), pickling.import_path()
        saved = SavedModel(str(path), *where, structure_hash(model, dtypes=False))
        append(self._folder / CALLS_LOG, saved)
        self.seconds += time.monotonic() - start
