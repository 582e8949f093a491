"""Saves whole calls: the model, the arguments before the call, and the output after it."""

import io
import os
import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchmedic.calls.generators import Generators
from torchmedic.capture.record import pickling, samples
from torchmedic.capture.record.arguments import replayable
from torchmedic.capture.record.digest import digest
from torchmedic.capture.record.models import skips_hooks
from torchmedic.capture.record.snapshots import Snapshots
from torchmedic.records.recording import MOST_BYTES, NO_ROOM, Sample
from torchmedic.runtime.identity import Identity
from torchmedic.runtime.interception import Call


@dataclass(frozen=True)
class Arguments:
    """A call's arguments and the random generators, as they were before it."""

    pickled: bytes
    generators: Generators


@dataclass(frozen=True)
class Slot:
    """A call's place in the sample."""

    reservoir: samples.Reservoir
    roles: list[str]
    elements: int
    model_file: str
    exact: bool


class Saver:
    """Its methods raise if something cannot be pickled or written."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The seconds that each model's calls have taken so far.
        self.costs: dict[Identity, float] = defaultdict(float)
        self._room = samples.Room(folder)
        self._snapshots = Snapshots(folder, self._room, self.costs)
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._reservoirs: dict[object, samples.Reservoir] = defaultdict(samples.Reservoir)

    @contextmanager
    def _charging(self, reservoir: samples.Reservoir | None) -> Iterator[None]:
        """Saving a model is paid once, and is no cost of the sample."""
        with self._lock:
            start = time.monotonic() - self._snapshots.seconds
            try:
                yield
            finally:
                if reservoir:
                    reservoir.seconds += time.monotonic() - self._snapshots.seconds - start

    def slot(self, call: Call, identity: Identity, elements: int) -> Slot | None:
        """None for a call that is not among the sample. For any other, the model is saved."""
        bare = skips_hooks(call)
        reservoir = self._reservoirs[identity, call.method, call.module.training, bare]
        with self._charging(reservoir):
            roles = reservoir.roles(elements)
            if not roles or not self._room.takes_call_of(reservoir):
                return None
            saved = self._snapshots.file_of(call.module, identity, bare)
        return saved and Slot(reservoir, roles, elements, *saved)

    def copy_arguments(self, call: Call, slot: Slot | None = None) -> Arguments:
        buffer = io.BytesIO()
        with self._charging(slot.reservoir if slot else None):
            pickling.save(replayable(call.args, call.kwargs), buffer, MOST_BYTES)
            return Arguments(buffer.getvalue(), Generators())

    def write(self, slot: Slot, arguments: Arguments, output: Any) -> Sample:
        call_file = self._folder / f"{uuid.uuid4().hex}.call"
        output_file = call_file.with_suffix(".output")
        with self._charging(slot.reservoir):
            if len(arguments.pickled) > self._room.bytes:
                raise pickling.TooLarge(NO_ROOM)
            call_file.write_bytes(arguments.pickled)
            torch.save((digest(output), arguments.generators), output_file)
            size = len(arguments.pickled)
            self._room.bytes -= size + output_file.stat().st_size
            sample = Sample(slot.model_file, str(call_file), str(output_file), size, slot.exact)
            slot.reservoir.keep(sample, slot.elements, slot.roles)
        return sample
