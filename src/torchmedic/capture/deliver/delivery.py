"""One model of the program: when it is rewritten, and when it gets its own layers back."""

import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torchmedic.capture.deliver.gradients import Gradients
from torchmedic.capture.deliver.modes import is_training
from torchmedic.capture.deliver.supervisor import Supervisor, supervisor_of
from torchmedic.capture.outermost import Call
from torchmedic.catalog.knobs import active
from torchmedic.catalog.recipe import Recipe
from torchmedic.core.errors import TorchmedicError
from torchmedic.rewrite.apply import apply_loaded
from torchmedic.rewrite.calls import warn
from torchmedic.rewrite.tuning import plan_of

# A rewrite takes about as long as loading the model, so one that is saved or copied between all
# its calls is better left as it is.
_MAX_REWRITES = 8


class Delivery:
    """It lives as long as its model, and so must not keep that alive."""

    def __init__(self, model: nn.Module, table: str, recipe: Recipe, path: Path) -> None:
        self._model = weakref.ref(model)
        self.table, self.recipe, self.path = table, recipe.of_model(table), path
        self.gradients = Gradients(self)
        # Held while the model is being changed. Calls from other threads wait for it.
        self.lock = threading.RLock()
        # Held by the one call that waits for its first forward, which `_waiting` ends.
        self._turn = threading.Lock()
        self._waiting = ExitStack()
        self.called = False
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
        model = call.module
        if self.trains:
            self.prepare()
            return run()
        if call.method == "forward":
            with self.lock:
                if self._is_pending():
                    self._waiting.close()
                    if self.gradients.must_learn(model, call.args, call.kwargs) and not is_training(
                        model
                    ):
                        return self.gradients.learn(model, call.run, call.args, call.kwargs)
                    self._rewrite_if_ready()
            return run()
        with ExitStack() as waiting:
            waiting.enter_context(self._turn)
            with self.lock:
                if self._is_pending() and is_training(model):
                    self._wait_for_forward(waiting)
                else:
                    self._rewrite_if_ready()
                    waiting.close()
            return run()

    def prepare(self) -> None:
        """Rewrite the model ahead of its first call, if it is ready for one."""
        with self.lock:
            if not self.ended and (self.trains or not is_training(self.model)):
                self._rewrite()

    def pause(self) -> None:
        """Give the model its own layers until its next call."""
        with self.lock:
            if supervisor := supervisor_of(self.model):
                supervisor.restore()

    def end(self, reason: str) -> None:
        """Give the model its own layers for good. One that was never called may start again."""
        with self.lock:
            if self._model() is not None:
                self.pause()
            if self.called and not self.ended:
                self.ended = True
                self._warn(f"{self.table} runs on its original layers from here on: {reason}")

    def reset_locks(self) -> None:
        self.lock, self._turn = threading.RLock(), threading.Lock()
        if supervisor := supervisor_of(self.model):
            supervisor.reset_locks()

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)

    def _is_pending(self) -> bool:
        return not self.ended and plan_of(self.model) is None

    def _wait_for_forward(self, waiting: ExitStack) -> None:
        """A method such as `encode` may itself call `eval()`, so its mode shows only later."""
        parts = set(map(id, self.model.modules()))

        def before_forward(module: nn.Module, args: Any) -> None:
            if id(module) in parts:
                with self.lock:
                    waiting.close()
                    self._rewrite_if_ready()

        waiting.enter_context(register_module_forward_pre_hook(before_forward))
        self._waiting = waiting

    def _rewrite_if_ready(self) -> None:
        if not self._is_pending():
            return
        if is_training(self.model):
            self._warn(
                f"{self.table} is called in training mode, and the recipe is for inference; "
                "it runs on its original layers until the program calls eval()"
            )
        elif self._rewrites >= _MAX_REWRITES:
            self.end("the program keeps saving, copying or changing it between calls")
        else:
            self._rewrite()

    def _rewrite(self) -> None:
        model = self.model
        self._rewrites += 1
        for part in model.modules():
            if supervisor := supervisor_of(part):
                supervisor.delivery.pause()
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        supervisor = Supervisor(self)
        try:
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
            supervisor.activate()
        if doubts and self._rewrites == 1:
            warn(f"recipe '{self.path}', for {self.table}: {'; '.join(doubts)}")
