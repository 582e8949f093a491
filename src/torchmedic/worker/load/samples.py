"""`--data`: images, audio files or lines of text as requests, through the model's preprocessing."""

import hashlib
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from torchmedic.calls.trees import tensors
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import read_text
from torchmedic.core.units import MIB
from torchmedic.worker.load import media
from torchmedic.worker.load.preprocessing import Kind, Preprocessing, Preprocessor
from torchmedic.workloads.samples import SampleFiles
from torchmedic.workloads.shapes import InputSpec, parse_input
from torchmedic.workloads.workload import RUN_FOLDER_VARIABLE, Workload

# Every worker holds all the requests, and no check has time for more than these.
MAX_REQUESTS = 1000
MAX_BYTES = 256 * MIB

_NOUNS = {"images": "image", "audio": "audio file", "text": "line"}
# How many of the files that were left out the report names.
_NAMED_FILES = 3


def load_samples(
    workload: Workload, files: SampleFiles, preprocessor: Preprocessor | None
) -> tuple[list[Any], str]:
    """The requests, and a remark that says how they were read.

    Only the first worker of a run decodes them. It leaves the tensors in the run's folder, so that
    decoding adds nothing to the time or the peak memory of the others.
    """
    if not (folder := os.environ.get(RUN_FOLDER_VARIABLE)):
        return _Reader(workload, files, preprocessor).read()
    key = repr((workload.target, workload.data, workload.inputs, workload.call, workload.seed))
    saved = Path(folder, f"samples-{hashlib.sha256(key.encode()).hexdigest()}.pt")
    if saved.exists():
        requests, remark = torch.load(saved, weights_only=True)
    else:
        requests, remark = _Reader(workload, files, preprocessor).read()
        partial = saved.with_suffix(f".{os.getpid()}")
        torch.save((requests, remark), partial)
        partial.replace(saved)
    return requests, remark


class _Reader:
    def __init__(
        self, workload: Workload, files: SampleFiles, preprocessor: Preprocessor | None
    ) -> None:
        self.path, self.seed = Path(workload.data), workload.seed
        self.kind, self.preprocessing = _choose_kind(workload, files, preprocessor)
        self.samples: Sequence[Any] = getattr(files, self.kind)
        if self.kind == "text":
            lines = read_text(self.path, "--data").split("\n")
            self.samples = [line.strip() for line in lines if line.strip()]
        # Of `--input`, the first argument counts. The processor decides on the others.
        specs = [parse_input(text) for text in workload.inputs]
        self.spec: InputSpec | None = specs[0] if specs and specs[0].dims else None
        self.batch_sizes = range(1, 2)
        if self.spec and self.spec.in_list:
            count = 1 + sum(spec.in_list == "next" for spec in specs)
            self.batch_sizes = range(count, count + 1)
        elif self.spec:
            self.batch_sizes = self.spec.sizes[0]
        self.left_out: list[str] = []
        self.cut = 0

    def read(self) -> tuple[list[Any], str]:
        lengths = self.spec.sizes[-1] if self.spec and self.kind == "text" else None
        requests: dict[int, Any] = {}
        used = size = 0
        for first, batch in self._batches():
            requests[first] = request = self.preprocessing.encode(batch, lengths)
            self._require_fit(request)
            used += len(batch)
            size += sum(tensor.nbytes for tensor in tensors(request))
            if len(requests) == MAX_REQUESTS or size >= MAX_BYTES:
                break
        if not requests:
            raise self._too_few()
        return [requests[first] for first in sorted(requests)], self._remark(len(requests), used)

    def _order(self) -> list[int]:
        """Neighbours stay in one batch, and the batches are shuffled: any start is a fair draw."""
        count, batch = len(self.samples), self.batch_sizes[-1]
        whole = count // batch * batch
        starts = list(range(0, whole, batch))
        random.Random(self.seed).shuffle(starts)
        return [start + n for start in starts for n in range(batch)] + list(range(whole, count))

    def _batches(self) -> Iterator[tuple[int, list[Any]]]:
        """Decoded samples, with the place of the first."""
        batch: dict[int, Any] = {}
        for index in self._order():
            try:
                batch[index] = self._decode(self.samples[index])
            except media.Unreadable as error:
                name = os.path.relpath(self.samples[index], self.path)
                self.left_out.append(f"{self.path.name if name == '.' else name} ({error})")
            if len(batch) == self.batch_sizes[-1]:
                yield min(batch), list(batch.values())
                batch = {}
        if len(batch) in self.batch_sizes:
            yield min(batch), list(batch.values())

    def _decode(self, sample: Any) -> Any:
        if self.kind == "images":
            return media.read_image(sample, self.preprocessing.channels)
        if self.kind == "audio":
            rate = self.preprocessing.sampling_rate
            clip = media.read_audio(sample, rate)
            self.cut += len(clip) >= media.MAX_AUDIO_SECONDS * rate
            return clip
        return sample

    def _require_fit(self, request: Any) -> None:
        if self.spec is None:
            return
        named = request.get(self.spec.name) if isinstance(request, dict) else None
        shape = tensors(request if named is None else named)[0].shape
        if not self.spec.admits(shape):
            raise TorchmedicError(
                f"the model's preprocessing makes {'x'.join(map(str, shape))} of --data "
                f"'{self.path}', which does not fit --input {self.spec}",
                "beside images, audio or text, --input sets the batch size and a text's length; "
                "its other sizes must hold those that the preprocessing gives",
            )

    def _too_few(self) -> TorchmedicError:
        readable = len(self.samples) - len(self.left_out)
        if readable:
            return TorchmedicError(
                f"--data '{self.path}' holds {self._count(readable)}, too few for a batch of "
                f"--input {self.spec}",
                "give more samples, or a smaller batch",
            )
        if self.kind == "text":
            return TorchmedicError(f"--data '{self.path}' holds no text", "write a sample a line")
        return TorchmedicError(
            f"nothing in --data '{self.path}' can be read: {self._some_left_out()}",
            f"convert the files to {'JPEG or PNG' if self.kind == 'images' else 'WAV or FLAC'}",
        )

    def _count(self, number: int) -> str:
        return f"{number} {_NOUNS[self.kind]}{'' if number == 1 else 's'}"

    def _some_left_out(self) -> str:
        more = len(self.left_out) - _NAMED_FILES
        named = ", ".join(sorted(self.left_out)[:_NAMED_FILES])
        return f"{named} and {more} more" if more > 0 else named

    def _remark(self, requests: int, used: int) -> str:
        source = self._count(len(self.samples))
        if used < len(self.samples):
            source = f"{used} of its {source}"
        made = "one request" if requests == 1 else f"{requests} requests"
        sentences = [f"{self.path.resolve().name} gave {made}, from {source}."]
        if self.left_out:
            sentences.append(f"Left out: {self._some_left_out()}.")
        if self.cut:
            seconds = media.MAX_AUDIO_SECONDS
            sentences.append(f"Only the first {seconds} s of {self._count(self.cut)} were used.")
        return " ".join(filter(None, [*sentences, self.preprocessing.remark]))


def _choose_kind(
    workload: Workload, files: SampleFiles, preprocessor: Preprocessor | None
) -> tuple[Kind, Preprocessing]:
    """A folder may hold two kinds, as an album holds its cover. The model decides."""
    kinds: list[Kind] = ["images", "audio", "text"]
    present = [kind for kind in kinds if getattr(files, kind)]
    for kind in present:
        if preprocessor and (preprocessing := preprocessor(kind, workload.call)):
            return kind, preprocessing
    raise TorchmedicError(
        f"--data '{workload.data}' holds {' and '.join(present)}, "
        f"for which {workload.name} has no preprocessing",
        "give samples of the kind that the model takes, or a file of tensors",
    )
