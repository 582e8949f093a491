"""Tells the functions of transformers that we have read from all others, by their source.

One that a release, a model or the program has changed is not known, and so it runs.
"""

import functools
import hashlib
import inspect
from types import FunctionType
from typing import Any

# As in transformers 5.27.1. Add a digest only after comparing that source with this package.
_DIGESTS = {
    "fcdb0d9925117986",  # GenerationMixin._sample
    "7c114e9f38d6dc4a",  # GenerationMixin.prepare_inputs_for_generation
    "b6f8805c48f953c5",  # WhisperForConditionalGeneration.prepare_inputs_for_generation
    "aa5e6dcc92d26a5c",  # GenerationMixin._update_model_kwargs_for_generation
    "8487ce4004e5e750",  # GenerationMixin._has_unfinished_sequences
    "e41dc69b66b41346",  # StopCheck.__call__
    "42fd45a46c5fab29",  # LogitsProcessorList.__call__
    "d04919fae6db4aaa",  # MinLengthLogitsProcessor.__call__
    "c6b88ae9587f172d",  # MinNewTokensLengthLogitsProcessor.__call__
    "440c3e565956b03f",  # SuppressTokensAtBeginLogitsProcessor.__call__
    "9d0a27284ec2de43",  # SuppressTokensLogitsProcessor.__call__
    "e0d6cd410ed564db",  # TopPLogitsWarper.__call__
}


def is_stock(function: Any) -> bool:
    function = getattr(function, "__func__", function)
    return isinstance(function, FunctionType) and digest(function) in _DIGESTS


@functools.lru_cache(maxsize=64)
def digest(function: Any) -> str:
    """Of the function and all that it wraps, since a patch may wear the original's name."""
    source = ""
    while function is not None:
        try:
            source += inspect.getsource(function.__code__)
        except (AttributeError, OSError):
            return ""
        function = getattr(function, "__wrapped__", None)
    return hashlib.sha256(source.encode()).hexdigest()[:16]
