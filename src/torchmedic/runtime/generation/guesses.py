"""Guesses that the text goes on as it did before, and checks several tokens in one step.

The loop still picks each token from its own logits. Those for a guessed token are used only if the
loop picks that very token, so a wrong guess costs time and nothing else. When to guess depends on
the tokens and never on a clock, so that a program's runs repeat.
"""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from torchmedic.calls.closeness import relative_error
from torchmedic.runtime.context import TOO_SLOW
from torchmedic.runtime.generation.replay import has_hooks
from torchmedic.runtime.generation.steps import Steps
from torchmedic.runtime.model import Runtime, runtime_of

# With more rows than this, a step is bound by arithmetic and no longer by memory.
MAX_GUESSED = 7
# The last so many tokens must have stood together before.
_NGRAM = 2
# Steps of several tokens need graphs of their own. Guesses must first have been right for so many
# tokens: a few where the user has asked for graphs, and else enough to repay them.
_FIRST_HITS, _REPAYING_HITS = 8, 256
# Each comparison with single steps comes this many times as late as the one before.
_CHECK_SPACING = 32
# Of the logits, in float32 and in narrower types.
_MAX_ERROR, _MAX_NARROW_ERROR = 1e-4, 0.1
# The arguments that do not depend on how many tokens a step has.
_OF_THE_ENCODER = {"attention_mask", "input_features"}


@dataclass
class _History:
    hits: int = 0
    steps: int = 0
    next_check: int = 0
    has_failed: bool = False


_histories: weakref.WeakKeyDictionary[Runtime, _History] = weakref.WeakKeyDictionary()


def may_guess(steps: Steps, config: Any) -> bool:
    runtime = runtime_of(steps.model)
    tensors = {name for name, value in steps.inputs.items() if isinstance(value, Tensor)}
    return (
        runtime is not None
        and runtime.context.policy.rechecks
        and not runtime.root_site.wrappers
        and not config.do_sample
        and len(steps.inputs[steps.growing[0]]) == 1
        and all(map(_crops, _layers(steps)))
        and tensors <= {*steps.growing, *_OF_THE_ENCODER}
        and steps.is_private
    )


class Lookup:
    """Follows the earlier place at which the end of the text stood."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        # Where the token after each n-gram stands.
        self._after: dict[tuple[int, ...], int] = {}
        # The place of the next guess, and how many tokens before it match.
        self._place = self.matched = 0

    def add(self, token: int) -> None:
        is_hit = self.guess(1) == [token]
        self.tokens.append(token)
        ngram = tuple(self.tokens[-_NGRAM:])
        if is_hit:
            self._place, self.matched = self._place + 1, self.matched + 1
        else:
            self._place = self._after.get(ngram, 0)
            self.matched = _NGRAM if self._place else 0
        self._after[ngram] = len(self.tokens)

    def guess(self, count: int) -> list[int]:
        """No more tokens than have matched. At the end of the text, it goes round again."""
        count = min(count, self.matched)
        return (self.tokens[self._place : self._place + count] * count)[:count]


class Guesser:
    def __init__(self, steps: Steps, source: Any, max_length: int | None) -> None:
        runtime = runtime_of(steps.model)
        assert runtime
        self._steps, self._runtime, self._max_length = steps, runtime, max_length or 0
        self._history = _histories.setdefault(runtime, _History())
        self._lookup, self._seen = Lookup(), 0
        if steps.model.config.is_encoder_decoder and _are_tokens(source):
            for token in source[0].tolist():
                self._lookup.add(token)
        # The guessed tokens that the cache holds, each with the logits after it.
        self._ahead: list[tuple[int, Tensor]] = []
        # A guess needs a match of this length. Each that fails at once doubles it.
        self._needed = _NGRAM + 1
        self._was_whole = False
        self._is_unobserved: bool | None = None
        self._lengths = [layer.get_seq_length() for layer in _layers(steps)]

    def next_logits(self, input_ids: Tensor) -> Tensor:
        for token in input_ids[0, self._seen :].tolist():
            self._lookup.add(token)
        self._seen = input_ids.shape[1]
        token = self._lookup.tokens[-1]
        if self._ahead and self._ahead[0][0] == token:
            self._needed = _NGRAM + 1
            return self._ahead.pop(0)[1]
        self.take_back()
        if guess := self._guess():
            taken = self._steps.taken
            try:
                if logits := self._run_ahead(torch.tensor([[token, *guess]])):
                    self._ahead = list(zip(guess, logits[1:], strict=True))
                    self._needed *= 2
                    return logits[0]
            except Exception:  # The text may never reach a position that the model lacks.
                self._is_unobserved = False
            finally:
                if not self._ahead:
                    self._crop_to(taken)
        whole = self._runtime.context.counts.whole
        single = self._steps.next_logits(input_ids)
        self._was_whole = self._runtime.context.counts.whole > whole
        return single

    def _guess(self) -> list[int]:
        history, graphs = self._history, self._runtime.root_site.graphs
        if self._lookup.matched < self._needed or history.has_failed:
            return []
        history.hits += self._lookup.matched > _NGRAM + 1
        if history.hits < (_REPAYING_HITS if self._runtime.context.policy.waits else _FIRST_HITS):
            return []
        # A step that one graph serves, and that stores nothing, has no effects on the side.
        if not (graphs and self._was_whole) or any(each.trace.stores for each in graphs.versions):
            return []
        if self._is_unobserved is None:
            self._is_unobserved = all(map(_takes_any_step, self._steps.model.modules()))
        refusals = {kind.refusal for kind in list(graphs.kinds.values())} - {None, TOO_SLOW}
        if not self._is_unobserved or refusals:
            return []
        guess = self._lookup.guess(min(MAX_GUESSED, max(0, self._max_length - self._seen - 1)))
        return guess if all(_crops(layer, 1 + len(guess)) for layer in _layers(self._steps)) else []

    def _run_ahead(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """The logits after each token, or none if the model is not causal within a step."""
        history, steps, taken = self._history, self._steps, self._steps.taken
        if history.steps >= history.next_check:
            apart = torch.cat([steps.run(token) for token in tokens.split(1, dim=1)], dim=1)
            self._crop_to(taken)
            together, options = steps.run(tokens), self._runtime.context.options
            is_narrow = apart.dtype.itemsize < 4 or options.precision or options.dtype
            allowed = _MAX_NARROW_ERROR if is_narrow else _MAX_ERROR
            if together.shape != apart.shape or not relative_error(together, apart) <= allowed:
                history.has_failed = True
                return ()
            history.next_check = (history.steps + 1) * _CHECK_SPACING
        else:
            together = steps.run(tokens)
        history.steps += 1
        return together.unbind(1)

    def take_back(self) -> None:
        """Remove from the cache the guesses that the loop has not picked."""
        if self._ahead:
            self._crop_to(self._steps.taken - len(self._ahead))
            self._ahead = []

    def _crop_to(self, taken: int) -> None:
        """Layer by layer, since a step that was interrupted has filled only some."""
        self._steps.settle()
        for layer, length in zip(_layers(self._steps), self._lengths, strict=True):
            if (excess := layer.get_seq_length() - length - taken) > 0:
                layer.crop(-excess)
                # With the strides of a view, the next step would need another graph.
                layer.keys, layer.values = layer.keys.contiguous(), layer.values.contiguous()
        self._steps.taken = taken


def _layers(steps: Steps) -> Any:
    cache = steps.inputs["cache"]
    return getattr(cache, "self_attention_cache", cache).layers


def _are_tokens(source: Any) -> bool:
    return isinstance(source, Tensor) and source.dim() == 2 and source.dtype == torch.long


def _crops(layer: Any, added: int = 0) -> bool:
    """A sliding window cannot be cropped once it is full."""
    if type(layer) is DynamicSlidingWindowLayer:
        return bool(layer.get_seq_length() + added < layer.sliding_window)
    return type(layer) is DynamicLayer


def _takes_any_step(module: Any) -> bool:
    """Hooks would see the guesses, and some rotary embeddings go by a step's last position."""
    rope = str(vars(module).get("rope_type"))
    return not (module.training or has_hooks(module) or "dynamic" in rope or "longrope" in rope)
