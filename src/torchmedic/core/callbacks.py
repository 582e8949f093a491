"""Arguments through which a call reports to its caller. They are never replayed."""

from collections.abc import Mapping
from typing import Any

# A streamer prints or feeds a queue, and a callback may do anything. What steers the answer, such
# as `stopping_criteria` or `logits_processor`, is part of the call.
_REPORTERS = ("streamer", "callback", "monitor_progress")


def without_callbacks(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if not _reports(name, value)}


def _reports(name: str, value: Any) -> bool:
    is_setting = isinstance(value, bool | int | float | str)  # Such as callback_steps=10.
    return not is_setting and any(word in name for word in _REPORTERS)
