"""One model of the program: when it is rewritten, and when it gets its own layers back."""

import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from torchmedic.capture.inject.gradients import Gradients
from torchmedic.capture.inject.modes import is_training
from torchmedic.capture.inject.supervisor import Supervisor, supervisor_of
from torchmedic.capture.outermost import Call
from torchmedic.catalog.knobs import active
from torchmedic.catalog.recipe import Recipe
from torchmedic.core import matches
from torchmedic.core.errors import TorchmedicError
from torchmedic.runtime.apply import apply_loaded
from torchmedic.runtime.calls import warn
from torchmedic.runtime.tuning import plan_of

# A rewrite takes about as long as loading the model, so one that is saved or copied between all
# its calls is better left as it is.
_MAX_REWRITES = 8
# How long a call waits for others to leave the original, before it runs on that too.
_MAX_WAIT_SECONDS = 5
# Nothing shows when a thread has finished saving a model, unless that thread calls it again.
_SAVING_SECONDS = 10


class Delivery:
    """It lives as long as its model, and so must not keep that alive."""

    def __init__(self, model: nn.Module, table: str, recipe: Recipe, path: Path) -> None:
        self._model = weakref.ref(model)
        self.table, self.recipe, self.path = table, recipe.of_model(table), path
        self.gradients = Gradients(self)
        self.reset_locks()
        self._called = False
        self.trains = bool(self.recipe.verified.get("train"))
        # Whether the model is left as it is from now on.
        self.ended = not active(self.recipe.variant.knobs, process=False)
        self._rewrites = 0
        self._warned = False

    @property
    def model(self) -> nn.Module:
        model = self._model()
        assert model is not None
        return model

    def call(self, call: Call, run: Callable[[], Any]) -> Any:
        """Make the program's `call`, which `run` does, with the model rewritten first."""
        model, is_forward = call.module, call.method == "forward"
        with self.lock:
            if plan_of(model) is None:  # Else its supervisor notes the call.
                self.note_call()
            if self.trains:
                self._rewrite()
            elif self._is_pending() and not is_training(model):
                if not self._is_being_saved():
                    self.lock.wait_for(self._may_rewrite, _MAX_WAIT_SECONDS)
                if is_forward and self._is_pending() and self._must_learn(call):
                    return self.gradients.learn(model, call.run, call.args, call.kwargs)
                if self._may_rewrite():
                    self._rewrite()
            elif self._is_pending() and is_forward:
                self._warn(
                    f"{self.table} is called in training mode, and the recipe is for inference; "
                    "it runs on its original layers until the program calls eval()"
                )
            on_original = self._is_pending()
            if on_original:
                self._calls_on_original += 1
        try:
            return run()
        finally:
            if on_original:
                with self.lock:
                    self._calls_on_original -= 1
                    self.lock.notify_all()

    def note_call(self) -> None:
        if not self._called:
            self._called = True
            matches.note(self.table)

    def after_eval(self) -> None:
        """A method such as `encode` may call `eval()` itself, and be the program's only call.

        Under `dtype` that call stays as it is, since nothing would convert its arguments.
        """
        if self._calls_on_original and "dtype" not in self.recipe.variant.knobs:
            self.prepare()

    def prepare(self) -> None:
        """Rewrite the model ahead of its first call, if it is ready for one."""
        with self.lock:
            if not self.trains and not is_training(self.model):
                self._rewrite()

    def pause(self) -> None:
        """Give the model its own layers until its next call."""
        with self.lock:
            if supervisor := supervisor_of(self.model):
                supervisor.restore()

    def pause_for_saving(self) -> None:
        with self.lock:
            self._saver = threading.get_ident()
            self._saving_until = time.monotonic() + _SAVING_SECONDS
            self.pause()

    def end(self, reason: str) -> None:
        """Give the model its own layers for good. One that was never called may start again."""
        with self.lock:
            if self._model() is not None:
                self.pause()
            if self._called and not self.ended:
                self.ended = True
                self._warn(f"{self.table} runs on its original layers from here on: {reason}")

    def reset_locks(self) -> None:
        # Held while the model is being changed. Calls from other threads wait for it.
        self.lock = threading.Condition()
        self._calls_on_original = 0
        # The thread that is saving the model, and until when other threads leave it as it is.
        self._saver, self._saving_until = 0, 0.0
        if supervisor := supervisor_of(self.model):
            supervisor.reset_locks()

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)

    def _is_pending(self) -> bool:
        return not self.ended and plan_of(self.model) is None

    def _is_being_saved(self) -> bool:
        return self._saver != threading.get_ident() and time.monotonic() < self._saving_until

    def _may_rewrite(self) -> bool:
        return self._calls_on_original <= 0 or not self._is_pending()

    def _must_learn(self, call: Call) -> bool:
        return self.gradients.must_learn(call.module, call.args, call.kwargs)

    def _rewrite(self) -> None:
        if not self._is_pending() or self._is_being_saved():
            return
        if self._rewrites >= _MAX_REWRITES:
            self.end("the program keeps saving, copying or changing it between calls")
            return
        self._rewrites += 1
        model = self.model
        for part in model.modules():
            if supervisor := supervisor_of(part):
                supervisor.delivery.pause()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        try:
            supervisor = Supervisor(self)
            with torch.random.fork_rng(devices=[]):  # The program's random numbers stay the same.
                _, doubts = apply_loaded(model, self.recipe, self.path, True, supervisor)
        except Exception as error:  # The program must go on, whatever keeps us from rewriting.
            cause = error.message if isinstance(error, TorchmedicError) else repr(error)
            self.ended = True
            self._warn(f"{self.table} runs on its original layers: rewriting it failed: {cause}")
            return
        # The program may count or collect the parameters that require gradients.
        for weight in trained:
            if not weight.requires_grad:
                weight.requires_grad_(True)
        if self.trains:
            self.ended = True  # Nothing that the program may do calls for the original layers.
        else:
            if trained and supervisor.plan.rewrote_weights:
                self.gradients.standing_obstacle = "the recipe replaces its weights"
            supervisor.activate()
        self.lock.notify_all()
        if doubts and self._rewrites == 1:
            warn(f"recipe '{self.path}', for {self.table}: {'; '.join(doubts)}")
