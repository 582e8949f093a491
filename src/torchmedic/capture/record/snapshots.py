"""Saves each model of the program once, whichever of its processes meets it first."""

import hashlib
import shutil
import sys
import time
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor, nn

from torchmedic.capture.record import pickling
from torchmedic.capture.record.log import append
from torchmedic.records.recording import CALLS_LOG, SavedModel
from torchmedic.runtime.identity import Identity, identify

# A program may warm a model up before it loads the weights, or hold an ensemble of one structure.
_MOST_STATES = 3
_MOST_MODELS = 64
# Of the free disk, for any one model. The rest is for the program and for the references.
_DISK_SHARE = 0.4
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


def _fingerprint(model: nn.Module, identity: Identity) -> str:
    """The same in every process that has loaded the same weights."""
    values = [_some_values(weight) for weight in model.parameters()]
    return hashlib.sha256(repr((identity, model.training, values)).encode()).hexdigest()[:16]


def _some_values(weight: Tensor) -> list[float]:
    if not _is_plain(weight):
        return []
    flat = weight.detach().reshape(-1)
    return flat[:: len(flat) // _FINGERPRINT_VALUES + 1].tolist()


class Snapshots:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # By a model's id and mode: its state when it was last saved, and the file.
        self._latest: dict[tuple[int, bool], tuple[_State, str]] = {}
        self._states: Counter[tuple[Identity, bool]] = Counter()
        # The time that writing models has taken.
        self.seconds = 0.0

    def file_of(self, model: nn.Module, identity: Identity) -> tuple[str, bool] | None:
        """The file that holds the model, and whether that is exactly as it is now.

        None if no more states are saved. Raises if the model cannot be saved.
        """
        key, state = (id(model), model.training), weights_state(model)
        if key in self._latest:
            saved, file = self._latest[key]
            if saved == state or model.training:
                return file, saved == state
        if identify(model) != identity:  # The program has only just changed it.
            return None
        path = self._folder / f"{_fingerprint(model, identity)}.model"
        if not path.exists():
            if not self._may_save(model, identity):
                return None
            self._states[identity, model.training] += 1
            self._save(model, path)
        if key not in self._latest:
            weakref.finalize(model, self._latest.pop, key, None)
        self._latest[key] = state, str(path)
        return str(path), True

    def _may_save(self, model: nn.Module, identity: Identity) -> bool:
        return (
            self._states[identity, model.training] < _MOST_STATES
            and len(list(self._folder.glob("*.model"))) < _MOST_MODELS
        )

    def _save(self, model: nn.Module, path: Path) -> None:
        start = time.monotonic()
        try:
            path.touch(exist_ok=False)
        except FileExistsError:  # Another process is saving it.
            return
        try:
            pickling.save(model, path, int(_DISK_SHARE * shutil.disk_usage(self._folder).free))
        except BaseException:
            path.unlink()
            raise
        saved = SavedModel(str(path), sys.executable, str(Path.cwd()), pickling.import_path())
        append(self._folder / CALLS_LOG, saved)
        self.seconds += time.monotonic() - start
