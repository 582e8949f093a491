"""From one real call to a graph, with the guards under which it means the same.

The user's answer comes from the call itself, since any mode changes what torch does. Only if that
call had no effects is it made again, on copies of its arguments, to be traced.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchmedic.calls import signals
from torchmedic.calls.trees import leaves
from torchmedic.graph.guards import ABSENT, Guard, Guards, Kind
from torchmedic.graph.ir import Graph, NoGraph
from torchmedic.graph.passes.writes import isolate_writes
from torchmedic.graph.trace.lookups import announced_lookups
from torchmedic.graph.trace.objects import Flat, Template, contents, parts_of
from torchmedic.graph.trace.state import State
from torchmedic.graph.trace.symbols import is_symbol
from torchmedic.graph.trace.tracer import Tracer
from torchmedic.graph.trace.watch import Watch


class Store:
    """An attribute or an item in which a call leaves a tensor, from `place` in its template."""

    def __init__(self, guard: Guard, key: Any, place: int) -> None:
        self.key, self.place = key, place
        # A module's attributes may lead back to it, so they are not held.
        self._is_weak = isinstance(guard.key, nn.Module)
        self._owner: Any = weakref.ref(guard.key) if self._is_weak else guard.owner

    @property
    def table(self) -> Any:
        return vars(self._owner()) if self._is_weak else self._owner

    @property
    def value(self) -> Any:
        return dict.get(self.table, self.key)


@dataclass
class Trace:
    graph: Graph
    input_count: int
    guards: Guards
    weights: list[Tensor]
    # Whether a weight's `requires_grad` could change what the call does.
    depends_on_requires_grad: bool
    # For each output of the graph.
    requires_grad: list[bool]
    is_inference: list[bool]
    # Builds what the call returns, in `returned`, and stores in its arguments what it stored.
    template: Template
    returned: int
    stores: list[Store]
    # The addresses of the state, and those that were arguments too. The Python may compare them.
    held: set[int]
    held_arguments: set[int]

    def finish(self, objects: list[Any], results: Sequence[Any]) -> Any:
        values = self.template.build(objects, results)
        for store in self.stores:
            dict.__setitem__(store.table, store.key, values[store.place])
        return values[self.returned]


class Recording:
    """One call, as it was before it ran. `arguments` is the flat form of `(args, kwargs)`."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, arguments: Flat) -> None:
        self.function, self.module, self.arguments = function, module, arguments
        given = [part for value in arguments.by_identity for part in parts_of(value)]
        self._roots = [module, function, *given, *map(type, arguments.objects)]
        self._copier = Template([], _is_input, set(map(id, arguments.by_identity)))
        self._copied = self._copier.add(arguments.objects[0])

    def copy_arguments(self, leaves: Sequence[Any]) -> Any:
        return self._copier.build([], leaves)[self._copied]

    def start_watching(self) -> None:
        self._modes, self._writes = _modes(), self._count_writes()
        self._watch = Watch(State(self._roots, {}), stops=False)

    def _count_writes(self) -> list[int]:
        tensors = [leaf for leaf in self.arguments.leaves if isinstance(leaf, Tensor)]
        return [tensor._version for tensor in tensors if not tensor.is_inference()]

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Makes the real call, once."""
        return self._watch.run(self.function, self.module, *args, **kwargs)

    def trace(self, place_of: Callable[[nn.Module | None], str], varying: Container[int]) -> Trace:
        """After the real call. The numbers at the positions `varying` are traced as symbols."""
        if self._watch.fault or self._watch.objection:
            raise self._watch.fault or self._watch.objection  # type: ignore[misc]
        if _modes() != self._modes:
            raise NoGraph("it leaves one of torch's modes changed")
        if self._count_writes() != self._writes:
            raise NoGraph("it writes to a tensor that it takes", may_pass=True)
        self._real_stores = {
            (id(guard.owner), key)
            for guard in self._watch.state.changes()
            for key in _stored_tensors(guard)
        }
        try:
            return self._trace(place_of, varying, symbolic=True)
        except _Raised:  # Some code takes no symbol for a size.
            pass
        try:
            return self._trace(place_of, varying, symbolic=False)
        except _Raised as raised:
            raise NoGraph(f"tracing it raises {raised}") from None

    def _trace(self, place_of: Any, varying: Container[int], symbolic: bool) -> Trace:
        state = State(self._roots, self._watch.state.functions)
        watch = Watch(state, stops=True)
        tracer = Tracer(watch, place_of, symbolic)
        given = self.arguments.leaves
        if any(isinstance(leaf, Tensor) and vars(leaf) for leaf in given):
            raise NoGraph("a tensor that it takes has attributes")
        inputs = [tracer.add_input(n, leaf, n in varying) for n, leaf in enumerate(given)]
        args, kwargs = copied = self.copy_arguments(inputs)
        objects = Flat(copied).objects
        before = list(map(contents, objects))
        # What another thread changes meanwhile must stay.
        takes_back_all, others = True, _time_of_other_threads()
        try:
            has_grad = torch.is_grad_enabled()
            with torch.set_grad_enabled(has_grad), announced_lookups(watch.note_lookup), tracer:
                output = watch.run(self.function, self.module, *args, **kwargs)
            takes_back_all = not watch.objection and _time_of_other_threads() == others
        except Exception as error:
            signals.raise_if_signalled(error)
            raise watch.fault or _Raised(type(error).__name__) from None
        finally:
            tracer.numbers.graph = None
            while torch._C._len_torch_function_stack():  # An interrupt may have left it on.
                torch._C._pop_torch_function_stack()
            stored = [(guard, _entries(guard)) for guard in state.changes()]
            for guard, _ in stored:
                self._take_back(guard, tracer, takes_back_all)
        if problem := watch.fault or watch.objection or tracer.objection:
            raise problem
        if code := state.unreached_closure():
            raise NoGraph(f"{code.co_qualname} has a closure whose state cannot be seen")

        template = Template(objects, _is_result, state.seen)
        for original, copy, old in zip(self.arguments.objects, objects, before, strict=True):
            if template.add_changes(copy, old) and id(original) in state.seen:
                raise NoGraph("it changes an argument that the model also holds")
        returned = template.add(output)
        stores = [
            Store(guard, key, template.add(entries[key]))
            for guard, entries in stored
            for key in _stored_tensors(guard, entries)
        ]
        results = template.leaves
        if any(
            isinstance(result, Tensor) and vars(result) and id(result) not in state.seen
            for result in results
        ):
            raise NoGraph("a tensor that it gives has attributes")
        graph = tracer.graph
        graph.outputs = [
            tracer.numbers.operand(r) if is_symbol(r) else tracer.node_of(r) for r in results
        ]
        for store in stores:
            if id(store.value) in tracer.weights:
                raise NoGraph(f"it carries {store.key} from one call to the next")
        isolate_writes(graph)
        template.finish()
        held = {address for address, value in state.seen.items() if type(value) is not tuple}
        return Trace(
            graph,
            len(given),
            self._guards(state, watch, {(id(each.table), each.key) for each in stores}),
            [node.target for node in tracer.weights.values()],
            tracer.reads_requires_grad or torch.is_grad_enabled(),
            [isinstance(result, Tensor) and result.requires_grad for result in results],
            [isinstance(result, Tensor) and result.is_inference() for result in results],
            template,
            returned,
            stores,
            held,
            self.arguments.among(held),
        )

    def _take_back(self, guard: Guard, tracer: Tracer, whole: bool) -> None:
        """Unless `whole`, only the trace's own values go, and what the real call has stored too.

        What only the trace has come upon, by a computed name, is taken for its own.
        """
        whole = whole or all(each.owner is not guard.owner for each in self._watch.state.guards)
        _restore(guard, lambda value: whole or _holds_traced(tracer, value))
        if guard.kind is Kind.DICT:
            for key, old in zip(guard.expected[::2], guard.expected[1::2], strict=True):
                if (id(guard.owner), key) in self._real_stores:
                    _put_back(guard, key, old)

    def _guards(self, state: State, watch: Watch, stored: set[tuple[int, Any]]) -> Guards:
        if not state.compiled().hold():  # A cache has grown, or another thread has been at work.
            traced, state = state, state.again(self._roots)
            for guard in traced.changes():
                if any((id(guard.owner), key) not in stored for key in _stored_tensors(guard)):
                    raise NoGraph(f"it changes {guard.name}", may_pass=True)
        tables = {table for table, _ in stored}
        for guard in state.guards:
            if guard.kind is Kind.DICT and id(guard.owner) in tables:
                expected: Any = guard.expected
                for index in range(0, len(expected), 2):
                    if (id(guard.owner), expected[index]) in stored:
                        expected[index + 1] = ABSENT
        for getter in self._watch.settings | watch.settings:
            state.add_setting(getter)
        return state.compiled()


class _Raised(Exception):
    pass


def _modes() -> tuple[Any, ...]:
    autocast = torch.is_autocast_enabled("cpu")
    return torch.is_grad_enabled(), autocast, torch._C._len_torch_function_stack()


def _is_input(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter, int, float)


def _is_result(value: Any) -> bool:
    return is_symbol(value) or isinstance(value, Tensor)


def _entries(guard: Guard) -> dict[Any, Any]:
    return dict(dict.items(guard.owner)) if guard.kind is Kind.DICT else {}


def _stored_tensors(guard: Guard, entries: dict[Any, Any] | None = None) -> list[Any]:
    """The keys under which the call has stored a tensor. Raises for any other change."""
    name = guard.name
    if guard.kind is Kind.DICT and not isinstance(guard.key, type):
        before = dict(zip(guard.expected[::2], guard.expected[1::2], strict=True))
        now = _entries(guard) if entries is None else entries
        keys = [key for key in before | now if before.get(key, ABSENT) is not now.get(key, ABSENT)]
        # The real call may put a tensor where there was none. The traced one then finds it there.
        sides = [now] if entries is None else [now, before]
        others = [key for key in keys if any(type(side.get(key)) is not Tensor for side in sides)]
        if not others:
            return keys
        if name.startswith("an attribute") and isinstance(others[0], str):
            name = f"{others[0]}, {name}"
    raise NoGraph(f"it changes {name}", may_pass=True)


def _holds_traced(tracer: Tracer, value: Any) -> bool:
    if type(value) in (list, tuple):
        return any(_holds_traced(tracer, item) for item in value)
    return is_symbol(value) or any(tracer.has_made(leaf) for _, leaf in leaves(value))


def _time_of_other_threads() -> object:
    """Equal to an earlier result only if none has run since. Most just wait, as tqdm's does."""
    others = [each for each in threading.enumerate() if each is not threading.current_thread()]
    try:
        return [Path(f"/proc/self/task/{each.native_id}/schedstat").read_text() for each in others]
    except OSError:
        return object()


def _restore(guard: Guard, is_ours: Callable[[Any], bool]) -> None:
    """Take back what the traced call changed, which the user's program never made."""
    owner, expected = guard.owner, guard.expected
    if guard.kind is Kind.DICT:
        before, now = dict(zip(expected[::2], expected[1::2], strict=True)), _entries(guard)
        for key in before | now:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if old is not new and is_ours([key, new]):
                _put_back(guard, key, old)
    elif guard.kind is Kind.ITEM and is_ours(owner.get(guard.key)):
        _put_back(guard, guard.key, expected[0])
    elif guard.kind is Kind.ATTRIBUTE and expected[0] is not ABSENT:
        if is_ours(getattr(owner, guard.key, None)):
            object.__setattr__(owner, guard.key, expected[0])
    elif isinstance(owner, list | deque | set) and is_ours(list(owner)):
        owner.clear()
        (owner.update if isinstance(owner, set) else owner.extend)(expected)


def _put_back(guard: Guard, key: Any, value: Any) -> None:
    kind: Any = guard.key
    if isinstance(kind, type):  # Python caches a class's attributes, and must be told.
        type.__delattr__(kind, key) if value is ABSENT else type.__setattr__(kind, key, value)
    elif value is ABSENT:
        guard.owner.pop(key, None)
    else:
        guard.owner[key] = value
