"""How many tokens transformers' `generate` is asked for, where the user has not said."""

from typing import Any

from torch import nn

from torchmedic.records.model_info import is_generating
from torchmedic.worker.call import Call

# For a made-up prompt. The end token is ruled out, so that every variant does the same work.
_NEW_TOKENS = 32
# Given noise in place of speech or an image, a model may go on up to its limit.
_PROBE_TOKENS = 4
_LENGTHS = ("min_length", "max_length", "min_new_tokens", "max_new_tokens")


def takes_lengths(model: nn.Module) -> bool:
    return hasattr(model, "generation_config")


def for_made_up_prompts(model: nn.Module, method: str) -> dict[str, Any]:
    if not (is_generating(method) and takes_lengths(model)):
        return {}
    return {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}


def shortened(call: Call) -> Call:
    kept = {name: value for name, value in call.kwargs.items() if name not in _LENGTHS}
    return call._replace(kwargs=kept | {"max_new_tokens": _PROBE_TOKENS})
