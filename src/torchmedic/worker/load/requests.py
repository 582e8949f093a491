"""The requests of a workload. Request `i` is the same in every worker, and is made on demand."""

import difflib
import inspect
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls.trees import tensors
from torchmedic.core.callbacks import without_callbacks
from torchmedic.core.errors import TorchmedicError, unknown
from torchmedic.records.model_info import is_generating
from torchmedic.runtime.structure import dtype_name, float_dtype
from torchmedic.worker.call import Call as Call
from torchmedic.worker.call import Requests as Requests
from torchmedic.worker.call import count_elements as count_elements
from torchmedic.worker.load import lengths
from torchmedic.worker.load.hubs import Target
from torchmedic.workloads.replay import Listed, Packed, Shapes, pick
from torchmedic.workloads.shapes import InputSpec, as_arguments, envelope, parse_input
from torchmedic.workloads.workload import Workload

# The mean and the spread of each kind of probe. A constant would make a norm divide 0 by 0.
PROBES = {"random": (0.0, 1.0), "flat": (1.0, 0.01), "offset": (4.0, 1.0)}


def _floats(shape: Sequence[int], dtype: torch.dtype, kind: str, seed: int) -> Tensor:
    mean, spread = PROBES[kind]
    generator = torch.Generator().manual_seed(seed)
    return torch.empty(tuple(shape)).normal_(mean, spread, generator=generator).to(dtype)


def _is_attention_mask(name: str) -> bool:
    """Such a mask holds ones and zeros even where it is a float tensor."""
    return name.endswith("attention_mask")


# What makes tensors of different requests the same input: their place, name, rank and dtype.
_InputKey = tuple[int, str | None, int, str]


def _keyed_shapes(call: Call) -> dict[_InputKey, list[int]]:
    named = [*((None, value) for value in call.args), *call.kwargs.items()]
    flat = [(name, tensor) for name, value in named for tensor in tensors(value)]
    return {
        (place, name, tensor.dim(), dtype_name(tensor.dtype)): [max(1, n) for n in tensor.shape]
        for place, (name, tensor) in enumerate(flat)
    }


class Given(Requests):
    """The user's own tensors, in order and then from the top again."""

    has_data = True

    def __init__(self, calls: Sequence[Call], seed: int, takes_lengths: bool = False) -> None:
        calls = [call._replace(kwargs=without_callbacks(call.kwargs)) for call in calls]
        self.calls, self.seed, self._takes_lengths = calls, seed, takes_lengths
        self.methods = {call.method for call in calls}
        self.repeats = len(calls) == 1
        self._ordered = sorted(calls, key=count_elements)
        self._counts = [count_elements(call) for call in self._ordered]
        shapes: dict[_InputKey, list[Sequence[int]]] = {}
        for call in calls:
            for key, shape in _keyed_shapes(call).items():
                shapes.setdefault(key, []).append(shape)
        self._keys = list(shapes)
        self.specs = [InputSpec(envelope(seen), key[1], key[3]) for key, seen in shapes.items()]

    @property
    def varying(self) -> bool:
        # Texts and arrays have sizes too, and no specs.
        return super().varying or self._counts[0] != self._counts[-1]

    def get(self, index: int) -> Call:
        return self.calls[index % len(self.calls)].copy()

    def probe(self, kind: str, size: str) -> Call:
        seeds = random.Random(f"{self.seed} {kind} {size}")

        def fill(tensor: Tensor) -> None:
            if kind != "data" and tensor.is_floating_point() and tensor.layout == torch.strided:
                tensor.copy_(_floats(tensor.shape, tensor.dtype, kind, seeds.getrandbits(62)))

        call = self._ordered[pick(self._counts, size)].copy()
        for tensor in tensors(call.args):
            fill(tensor)
        for name, value in call.kwargs.items():
            for tensor in [] if _is_attention_mask(name) else tensors(value):
                fill(tensor)
        if self._takes_lengths and call.generates and kind != "data" and size != "large":
            return lengths.shortened(call)
        return call

    def shapes_of(self, call: Call) -> list[list[int] | None]:
        shapes = _keyed_shapes(call)
        return [shapes.get(key) for key in self._keys]


def _named_size(sizes: range, name: str) -> int:
    if name == "odd":
        # Of the two sizes after the smallest, the one with fewer factors of two.
        return min(sizes[1:3] or sizes, key=lambda size: size & -size)
    return sizes[{"small": 0, "typical": (len(sizes) - 1) // 2, "large": -1}[name]]


class Drawn(Requests):
    """Seeded values, in shapes that are drawn from ranges or replayed from a log."""

    def __init__(
        self,
        specs: list[InputSpec],
        log: Listed | Packed | None,
        model: nn.Module,
        seed: int,
        method: str = "forward",
    ) -> None:
        self.specs, self.log, self.seed, self.method = specs, log, seed, method
        self.methods = {method}
        self.repeats = not self.varying
        positional = iter(parameters(model, method))
        # What the method calls each input.
        self.names: list[str] = []
        for spec in specs:
            name = self.names[-1] if spec.in_list == "next" else spec.name or next(positional, "")
            self.names.append(name.lower())
        self._settings = lengths.for_made_up_prompts(model, method)
        self._end = _end_token(model)
        self._vocabulary = _vocabulary(model)

    def get(self, index: int) -> Call:
        draws = random.Random(f"{self.seed} {index if self.varying else 0}")
        if self.log:
            return self._make(self.log.request(index), "random", draws)
        shapes = self._shapes({sizes: draws.choice(sizes) for sizes in self._ranges()})
        return self._make(shapes, "random", draws)

    def probe(self, kind: str, size: str) -> Call:
        shapes: Shapes
        if self.log:
            shapes = self.log.probe(size)
        else:
            shapes = self._shapes({sizes: _named_size(sizes, size) for sizes in self._ranges()})
        return self._make(shapes, kind, random.Random(f"{self.seed} {kind} {size}"))

    def at(self, shapes: Shapes, kind: str = "random") -> Call:
        """A request with one of `shapes` for each input."""
        return self._make(shapes, kind, random.Random(f"{self.seed} {kind} {shapes}"))

    def shapes_of(self, call: Call) -> list[list[int] | None]:
        args = iter(tensors(call.args))
        named = {name: iter(tensors(value)) for name, value in call.kwargs.items()}
        return [list(next(named[s.name] if s.name else args).shape) for s in self.specs]

    def _ranges(self) -> list[range]:
        """Equal ranges count once, so that they get the same size."""
        ranges = {sizes for spec in self.specs for sizes in spec.sizes}
        return sorted(ranges, key=lambda sizes: (sizes.start, sizes.stop, sizes.step))

    def _shapes(self, chosen: Mapping[range, int]) -> Shapes:
        return [[chosen[sizes] for sizes in spec.sizes] for spec in self.specs]

    def _make(self, shapes: Shapes, kind: str, draws: random.Random) -> Call:
        shapes = [*shapes, *(spec.largest for spec in self.specs[len(shapes) :])]
        values = [
            self._tensor(name, shape, getattr(torch, str(spec.dtype)), kind, draws)
            for spec, name, shape in zip(self.specs, self.names, shapes, strict=True)
        ]
        args, kwargs = as_arguments(self.specs, values)
        return Call(args, kwargs | self._settings, self.method)

    def _tensor(
        self, name: str, shape: Sequence[int], dtype: torch.dtype, kind: str, draws: random.Random
    ) -> Tensor:
        seed = draws.getrandbits(62)
        if (dtype.is_floating_point or dtype.is_complex) and not _is_attention_mask(name):
            return _floats(shape, dtype, kind, seed)
        if "mask" in name:
            # Most masks mark what to keep; torch.nn's mark what to leave out.
            keep = torch.ones(tuple(shape), dtype=torch.bool)
            return (~keep if "padding" in name else keep).to(dtype)
        if "type" in name or "segment" in name:
            return torch.zeros(tuple(shape), dtype=dtype)
        if "position" in name and shape:
            return torch.arange(shape[-1], dtype=dtype).expand(*shape).contiguous()
        limit = 2 if dtype == torch.bool else min(self._vocabulary, torch.iinfo(dtype).max)
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(limit, tuple(shape), generator=generator).to(dtype)
        if name == "input_ids" and self._end is not None and shape:
            ids[ids == self._end] = (self._end + 1) % limit
            ids[..., -1] = self._end
        return ids


def require_method(model: nn.Module, method: str) -> None:
    if not callable(getattr(model, method, None)):
        own = [n for n in dir(model) if not n.startswith("_") and not hasattr(nn.Module, n)]
        methods = [name for name in own if callable(inspect.getattr_static(model, name, None))]
        raise unknown(f"method of {type(model).__name__} in --call:", method, ["forward", *methods])


def parameters(model: nn.Module, method: str = "forward") -> Mapping[str, inspect.Parameter]:
    """The arguments of one of the model's methods, as far as they can be told."""
    function = getattr(model, method)
    if schema := getattr(function, "schema", None):  # TorchScript
        kind, empty = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return {
            a.name: inspect.Parameter(
                a.name, kind, default=None if a.has_default_value() else empty
            )
            for a in schema.arguments[1:]
            if a.name.isidentifier()
        }
    try:
        return inspect.signature(function).parameters
    except ValueError:
        return {}


def _vocabulary(model: Any) -> int:
    """A bound on integer inputs that every embedding table can take."""
    if size := getattr(getattr(model, "config", None), "vocab_size", None):
        return int(size)
    sizes = [
        getattr(module, "num_embeddings", None) or len(module.weight)
        for module in model.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        or getattr(module, "original_name", None) in ("Embedding", "EmbeddingBag")
    ]
    if isinstance(model, torch.fx.GraphModule):
        lookups = [n for n in model.graph.nodes if str(n.target).startswith("aten.embedding")]
        sizes += [len(n.args[0].meta["val"]) for n in lookups if "val" in n.args[0].meta]
    return int(min(sizes, default=255))


def _end_token(model: Any) -> int | None:
    """An encoder-decoder classifier reads its answer at the one end token of each text."""
    config = getattr(model, "config", None)
    token = getattr(config, "eos_token_id", None)
    return (
        token if isinstance(token, int) and getattr(config, "is_encoder_decoder", False) else None
    )


def as_calls(examples: Any, source: str = "the target's inputs") -> list[Call]:
    """A tensor, a tuple of arguments or a dict of keyword arguments; or a list of those."""
    calls = []
    for example in examples if isinstance(examples, list) else [examples]:
        if isinstance(example, Call):
            calls.append(example)
        elif isinstance(example, Mapping):
            calls.append(Call((), dict(example)))
        elif isinstance(example, Tensor | str | tuple):
            calls.append(Call(tuple(example) if isinstance(example, tuple) else (example,), {}))
    if not calls or (isinstance(examples, list) and len(calls) < len(examples)):
        raise TorchmedicError(
            f"{source} cannot be used: {examples!r:.80}",
            "give a tensor, a tuple of arguments, a dict of keyword arguments, or a list of those",
        )
    return calls


def _as_list(specs: list[InputSpec], default: InputSpec) -> list[InputSpec]:
    """A recipe and a log give a list's tensors one by one, such as a detector's images."""
    if any(len(spec.dims) != len(default.dims) for spec in specs):
        return specs
    return [replace(spec, in_list="next" if index else "first") for index, spec in enumerate(specs)]


def make_requests(workload: Workload, target: Target) -> Requests:
    drawn = workload.inputs and not workload.data
    given = None
    if target.examples is not None:
        calls = as_calls(target.examples)
        if workload.call != "forward":
            calls = [call._replace(method=workload.call) for call in calls]
        given = Given(calls, workload.seed, lengths.takes_lengths(target.model))
    if given and not drawn:
        return given
    defaults = given.specs if given else [parse_input(text) for text in target.inputs]
    if is_generating(workload.call) and not given:
        defaults = [spec for spec in defaults if spec.name != "decoder_input_ids"]
    specs = [parse_input(text) for text in workload.inputs] or defaults
    if not specs:
        raise TorchmedicError(
            f"the target {workload.name!r} comes with no inputs",
            "give their shapes, such as --input 1x3x224x224, or give --data or --shapes",
        )
    listed = workload.log if workload.inputs else target.log
    log: Listed | Packed | None = Listed(listed) if listed else None
    if workload.replay:
        log = Packed(workload.replay, [len(spec.dims) for spec in specs])
    takes = parameters(target.model, workload.call)
    any_keyword = not takes or any(p.kind is p.VAR_KEYWORD for p in takes.values())
    own = dtype_name(float_dtype(target.model) or torch.float32)
    for index, spec in enumerate(specs):
        if spec.name and spec.name not in takes:
            # A model that takes any keyword would swallow a mistyped one.
            mistyped = difflib.get_close_matches(spec.name, takes, cutoff=0.9)
            if mistyped or not any_keyword:
                source = "--shapes" if workload.replay else "--input"
                raise unknown(f"argument in {source}:", spec.name, takes)
        alike = [d for d in defaults if d.name == spec.name] if spec.name else defaults[index:]
        place = sum(earlier.in_list != "next" for earlier in specs[: index + 1]) - 1
        name = spec.name or "".join(list(takes)[place : place + 1])
        usual = "int64" if name.endswith("_ids") else own
        specs[index] = replace(spec, dtype=spec.dtype or (alike and alike[0].dtype) or usual)
    if len(defaults) == 1 and defaults[0].in_list and not any(spec.in_list for spec in specs):
        specs = _as_list(specs, defaults[0])
    # Giving the encoder's input leaves the decoder its default.
    named = {spec.name for spec in specs} | set(list(takes)[: sum(not s.name for s in specs)])
    specs += [d for d in defaults if d.name == "decoder_input_ids" and d.name not in named]
    return Drawn(specs, log, target.model, workload.seed, workload.call)
