"""Stands in for `_sample`, the loop of transformers' greedy search and sampling.

Their `generate` still prepares everything. A model that torchmedic does not serve gets their loop.
"""

import functools
import sys
from typing import Any

from torchmedic.core.bootstrap import standard_library_first
from torchmedic.runtime.context import thread, torch_intervenes
from torchmedic.runtime.model import site_of

_has_replaced = _serves_all = False


@functools.cache
def _our_loop(theirs: Any) -> Any:
    """None beside a transformers that we have not read, which may lack what ours imports."""
    with standard_library_first():
        from torchmedic.runtime.generation import stock

        if not stock.is_stock(theirs):
            return None
        from torchmedic.runtime.generation import loop
    return loop


def take_generation(of_all_models: bool = False) -> None:
    """Does nothing until the program has imported transformers' `generate`."""
    global _has_replaced, _serves_all
    _serves_all = _serves_all or of_all_models
    if _has_replaced:
        return
    mixin: Any = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", None)
    if not hasattr(mixin, "_sample"):
        return
    theirs, _has_replaced = mixin._sample, True

    @functools.wraps(theirs)
    def _sample(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        site = site_of(model)
        is_served = site.runtime.wants_graphs if site else _serves_all
        if not is_served or thread.plain or torch_intervenes() or not (loop := _our_loop(theirs)):
            return theirs(model, *args, **kwargs)
        # An encoder's tokens are not handed on. They are only a source of guesses.
        source = sys._getframe(1).f_locals.get("inputs_tensor")
        return loop.sample(theirs, source, model, *args, **kwargs)

    mixin._sample = _sample
