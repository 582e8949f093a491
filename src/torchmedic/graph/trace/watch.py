"""Notes the functions that run in a call, and the first thing that it does which a graph cannot."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from torchmedic.calls import signals
from torchmedic.graph.ir import NoGraph
from torchmedic.graph.trace.allowed import LIBRARIES, is_torch_setting, require_harmless
from torchmedic.graph.trace.lookups import end_watch, pause_collector
from torchmedic.graph.trace.state import State

# torch.nn's transformer layers take these only while nothing traces them. With a mask, they give
# other answers than the operators that a trace would see.
_FUSED_LAYERS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_NESTED_PATH = "_nested_tensor_from_mask"


def users_line(frame: FrameType | None) -> str:
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in LIBRARIES:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else ""


def _stop() -> None:
    sys.setprofile(None)
    end_watch()


class Watch:
    def __init__(self, state: State, stops: bool) -> None:
        """If it `stops`, the call ends at its first objection. The user's own call never does."""
        self.state, self._stops = state, stops
        self.objection: NoGraph | None = None
        self.fault: Exception | None = None
        self.settings: set[Any] = {torch.get_default_dtype}
        self.paused = False
        self._known: set[Any] = set()
        self._ours: set[Any] = {Watch.run.__code__, _stop.__code__}
        self._handlers = signals.handlers()

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Python 3.11 still calls a profiler that a finalizer has just removed, so it must live on.
        profiler = self._event
        try:
            pause_collector()
            sys.setprofile(profiler)
            return function(*args, **kwargs)
        finally:
            _stop()

    def note_lookup(self, owner: Any, name: str) -> None:
        if not self.paused:
            self._note(None, self.state.add_lookup, owner, name)

    def _event(self, frame: FrameType, event: str, builtin: Any) -> None:
        if self.paused:
            return
        if event == "call":
            if frame.f_code not in self._known:
                self._note(frame, self._note_function, frame)
        elif event == "c_call" and frame.f_code not in self._ours and builtin is not isinstance:
            self._note(frame, self._note_builtin, frame, builtin)

    def _note(self, frame: FrameType | None, method: Callable[..., None], *args: Any) -> None:
        try:
            self.paused = True
            method(*args)
        except NoGraph as objection:
            objection.line = users_line(frame or sys._getframe())
            self.objection = objection
            if self._stops:
                raise
            _stop()
        except Exception as error:
            signals.raise_if_signalled(error)
            self.fault = error
            _stop()
        finally:
            self.paused = False

    def _note_function(self, frame: FrameType) -> None:
        code = frame.f_code
        self._known.add(code)
        if code in self._handlers:  # It must run to its end, whatever it does.
            self.objection = NoGraph("a signal came during the call", may_pass=True)
            _stop()
        elif str(frame.f_globals.get("__name__")).startswith("torchmedic."):
            self._ours.add(code)
        elif code not in self.state.functions:
            self.state.add_function(code, frame.f_globals)

    def _note_builtin(self, frame: FrameType, builtin: Any) -> None:
        name = builtin.__name__
        if name == _NESTED_PATH or (
            name in _FUSED_LAYERS and frame.f_locals.get("merged_mask") is not None
        ):
            raise NoGraph("torch's fused transformer layer has its own way with a mask")
        owner = builtin.__self__
        if type(owner) is type(torch.autograd.Function) and torch.is_grad_enabled():
            raise NoGraph(f"gradients are on, and {owner.__name__} has a backward of its own")
        require_harmless(builtin)
        if is_torch_setting(builtin):
            self.settings.add(builtin)
