"""Finds the program's models as it calls them: all of them, or those that a recipe names."""

import atexit
import os
import weakref
from dataclasses import replace
from types import FunctionType
from typing import Any

from torch import nn

from torchmedic.core import matches
from torchmedic.core.bootstrap import say, standard_library_first
from torchmedic.graph.options import Options
from torchmedic.records.recipe import Recipe
from torchmedic.records.run_options import RunOptions
from torchmedic.runtime import interception
from torchmedic.runtime.context import Policy
from torchmedic.runtime.fork import end_threads_before_fork
from torchmedic.runtime.identity import identify
from torchmedic.runtime.model import runtime_of
from torchmedic.runtime.optimize import is_ours, optimize_all
from torchmedic.runtime.stats import summarised

# The summary names so many models, those with the most calls served first.
_MAX_SUMMARISED = 10


def watch_for(options: RunOptions) -> None:
    recipe, verbosity = options.recipe, options.verbosity
    policy = Policy(verbosity=verbosity, metric=options.metric, min_score=options.min_score)
    if recipe is None or recipe.serves_other_models:
        optimize_all(Options(precision=options.quantize), replace(policy, waits=True))
    if recipe and recipe.models:
        matcher = _Matcher(recipe, options.recipe_path, policy)
        end_threads_before_fork()
        interception.watch(matcher.handle, matcher.entry_methods)
    if verbosity != "quiet":
        atexit.register(_summarise, verbosity == "verbose")
        os.register_at_fork(after_in_child=_forget_the_parents_calls)


def _forget_the_parents_calls() -> None:
    for counts in summarised:
        counts.reset()


def _summarise(of_all: bool) -> None:
    called = [counts for counts in summarised if counts.whole + counts.in_parts or counts.reasons]
    called.sort(key=lambda counts: -counts.whole - counts.in_parts)
    # Losses and transforms are modules too. They are named only where nothing else is.
    shown = [counts for counts in called if of_all or counts.was_looked_at] or called[:1]
    for counts in shown[:_MAX_SUMMARISED]:
        say(counts.summary())


class _Matcher:
    def __init__(self, recipe: Recipe, path: object, policy: Policy) -> None:
        self.recipe, self.path, self.policy = recipe, path, policy
        # By the name of a class: the methods at which its models are met.
        self.methods: dict[str, set[str]] = {}
        for model in recipe.models.values():
            self.methods.setdefault(model.class_name, {"forward"}).update(model.calls)
        # By id, since a module need not be hashable.
        self._met: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()

    def entry_methods(self, kind: type[nn.Module]) -> list[str]:
        methods = list(self.methods.get(kind.__name__, ()))
        if methods and not isinstance(getattr(kind, "forward", None), FunctionType):
            methods.append("__call__")  # TorchScript's forward cannot be watched.
        return methods

    def handle(self, call: interception.Call) -> Any:
        module = call.module
        if call.method not in self.methods.get(type(module).__name__, ()):
            return call.ignore()
        if id(module) not in self._met and not is_ours():
            try:
                self._meet(module)
            except Exception as error:  # The program must go on.
                cause = getattr(error, "message", repr(error))
                say(f"{type(module).__name__} runs as written: torchmedic failed ({cause})")
        return call.run()

    def _meet(self, module: nn.Module) -> None:
        identity = identify(module)
        if identity is None:
            return  # Its lazy layers get their shapes in this call.
        self._met[id(module)] = module
        if runtime_of(module):
            return  # The program has used apply() or optimize() itself.
        table = self.recipe.find(*identity)
        if table is None:
            for name, model in self.recipe.models.items():
                if model.class_name == identity.class_name:
                    matches.note(name, matched=False)
            return
        # A model within this one is served with it, and is never met on its own.
        for part in module.modules():
            inner = identify(part) if type(part).__name__ in self.methods else None
            if inner and (found := self.recipe.find(*inner)):
                matches.note(found)
        with standard_library_first():
            from torchmedic.runtime.apply import apply_loaded

            _, doubts = apply_loaded(
                module, self.recipe.of_model(table), self.path, True, self.policy, table
            )
        if doubts:
            say(f"recipe '{self.path}', for {table}: {'; '.join(doubts)}")
