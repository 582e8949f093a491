"""Runs many native layers in a row, with the images between them in a workspace.

Images are numbered: first the inputs, and then the result of each step. Only the inputs and the
outputs are tensors, so the others cost no allocation and no checks.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmedic.kernels.native import library, workspace
from torchmedic.kernels.native.chain import Chain, Shape, channels_last_strides
from torchmedic.kernels.native.tensors import is_readable

_CHANNELS_LAST = torch.channels_last
# The input shapes whose arrangement is remembered. Making one anew takes some 10 µs a step.
_KEPT_ARRANGEMENTS = 16


class Step(NamedTuple):
    """`chain` takes the first of `sources`, and a second as its residual.

    Without a chain, the step concatenates the channels of its sources.
    """

    chain: Chain | None
    sources: tuple[int, ...]


class _Arrangement(NamedTuple):
    """Each image's shape, and its place in the workspace in floats."""

    shapes: list[Shape]
    offsets: list[int]
    floats: int


class Stretch:
    def __init__(self, input_count: int, steps: Sequence[Step], outputs: Sequence[int]) -> None:
        self._run = library.load().run
        self._steps, self._outputs = list(enumerate(steps, input_count)), outputs
        self._reads_planar = [self._only_stems_read(image) for image in range(input_count)]
        self._hosts, self._rivals = self._share_memory(input_count)
        self._arrange = functools.lru_cache(_KEPT_ARRANGEMENTS)(self._make_arrangement)

    def _only_stems_read(self, image: int) -> bool:
        return all(
            chain is not None and chain.reads_planar and image not in sources[1:]
            for _, (chain, sources) in self._steps
            if image in sources
        )

    def _share_memory(self, input_count: int) -> tuple[dict[int, int], dict[int, list[int]]]:
        """For each image in the workspace, its host: itself, or the residual that it overwrites.

        And for each host, the hosts that are in use at the same time.
        """
        last_read = {source: image for image, step in self._steps for source in step.sources}
        hosts: dict[int, int] = {}
        for image, (chain, sources) in self._steps:
            if image in self._outputs:
                continue
            added = sources[-1]
            is_spent = added in hosts and added != sources[0] and last_read[added] == image
            hosts[image] = hosts[added] if chain and is_spent else image
        ends = {host: last_read.get(image, image) for image, host in hosts.items()}
        rivals = {
            host: [
                other for other in ends if other <= end and host <= ends[other] and other != host
            ]
            for host, end in ends.items()
        }
        return hosts, rivals

    def _make_arrangement(self, *input_shapes: Shape) -> _Arrangement | None:
        """None where a step does not take its inputs."""
        shapes = list(input_shapes)
        for _, (chain, sources) in self._steps:
            given = [shapes[source] for source in sources]
            shape = chain.output_shape(given[0]) if chain else _concatenated_shape(given)
            if shape is None or (chain and given[1:] not in ([], [shape])):
                return None
            shapes.append(shape)

        # The largest go first, each into the lowest gap between its rivals.
        line = workspace.ALIGNMENT_FLOATS
        sizes = {host: -(-math.prod(shapes[host]) // line) * line for host in self._rivals}
        spans: dict[int, tuple[int, int]] = {}
        for host in sorted(sizes, key=lambda host: -sizes[host]):
            start = 0
            for begin, end in sorted(
                spans[rival] for rival in self._rivals[host] if rival in spans
            ):
                if start + sizes[host] <= begin:
                    break
                start = max(start, end)
            spans[host] = start, start + sizes[host]
        offsets = [0] * len(shapes)
        for image, host in self._hosts.items():
            offsets[image] = spans[host][0]
        return _Arrangement(shapes, offsets, max((end for _, end in spans.values()), default=0))

    def run(self, inputs: Sequence[Any]) -> list[Tensor] | None:
        """The outputs, or None for inputs that some layer would leave to torch."""
        if not all(is_readable(x) and x.dim() == 4 for x in inputs):
            return None
        arrangement = self._arrange(*[x.shape for x in inputs])
        if arrangement is None:
            return None

        tensors: dict[int, Tensor] = {}
        planar = set()
        for image, x in enumerate(inputs):
            if not x.is_contiguous(memory_format=_CHANNELS_LAST):
                if self._reads_planar[image] and x.is_contiguous():
                    planar.add(image)
                else:
                    x = x.contiguous(memory_format=_CHANNELS_LAST)
            tensors[image] = x
        for image in self._outputs:
            shape = arrangement.shapes[image]
            tensors[image] = inputs[0].new_empty_strided(shape, channels_last_strides(shape))

        memory = workspace.take(arrangement.floats)
        try:
            self._run_steps(arrangement, memory, tensors, planar)
        finally:
            workspace.give_back(memory)
        return [tensors[image] for image in self._outputs]

    def _run_steps(
        self,
        arrangement: _Arrangement,
        memory: workspace.Workspace,
        tensors: dict[int, Tensor],
        planar: set[int],
    ) -> None:
        shapes, offsets, _ = arrangement
        addresses = [memory.address + 4 * offset for offset in offsets]
        for image, tensor in tensors.items():
            addresses[image] = tensor.data_ptr()

        def view(image: int) -> Tensor:
            if image in tensors:
                return tensors[image]
            strides = channels_last_strides(shapes[image])
            return memory.values.as_strided(shapes[image], strides, offsets[image])

        # Python is slow after a kernel has swept the caches, so the requests are all made first.
        requests: list[bytes] = []
        for image, (chain, sources) in self._steps:
            if chain is None:
                self._run_all(requests)
                requests = []
                torch.cat([view(source) for source in sources], 1, out=view(image))
                continue
            x = sources[0]
            residual = addresses[sources[1]] if len(sources) > 1 else 0
            requests.append(
                chain.request(addresses[x], residual, addresses[image], shapes[x], x in planar)
            )
        self._run_all(requests)

    def _run_all(self, requests: list[bytes]) -> None:
        if any(map(self._run, requests)):
            raise MemoryError(library.OUT_OF_MEMORY)


def _concatenated_shape(shapes: list[Shape]) -> Shape | None:
    batch, _, height, width = shapes[0]
    if any((shape[0], *shape[2:]) != (batch, height, width) for shape in shapes):
        return None
    return batch, sum(shape[1] for shape in shapes), height, width
