"""A worker's life: answer each request, fork on demand, and die with the parent."""

import ctypes
import faulthandler
import functools
import gc
import importlib
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from torchmedic.capture.record import effects
from torchmedic.core.confinement import SCRATCH_VARIABLE, UNCONFINED_VARIABLE, confine
from torchmedic.records.channel import Channel
from torchmedic.records.protocol import verify
from torchmedic.records.protocol.processes import Fork, Preload, Reap
from torchmedic.worker import privacy
from torchmedic.worker.failures import describe_failure
from torchmedic.worker.handlers import handles
from torchmedic.worker.routes import answer, import_handlers, importing
from torchmedic.worker.state import State

_PR_SET_PDEATHSIG = 1


def serve(descriptor: int, parent: int) -> NoReturn:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    os.set_inheritable(descriptor, False)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    state = State(Channel(socket.socket(fileno=descriptor)))
    public = privacy.redact if privacy.IS_PRIVATE else lambda reply: reply
    with suppress(EOFError, ConnectionError):
        while True:
            request = state.channel.receive()
            try:
                # A fork server runs none of the user's code, and each fork needs rules of its own.
                if not isinstance(request, Preload | Fork | Reap):
                    _confine_once()
                state.channel.send({"result": public(answer(state, request))})
            except (Exception, SystemExit) as error:
                state.channel.send({"failure": public(describe_failure(error, state))})
    os._exit(0)


@functools.cache
def _confine_once() -> None:
    """If that fails, so does the request. The parent says whether the kernel can confine."""
    if folder := os.environ.get(SCRATCH_VARIABLE):
        if UNCONFINED_VARIABLE in os.environ:
            effects.forbid()
        else:
            confine(folder)


@handles(Preload)
def preload(state: State, modules: list[str]) -> None:
    """Import what the forks will need. Nothing may compute: a fork of an OpenMP pool can hang."""
    with suppress(Exception):  # The fork that needs it will report why.
        import_handlers(verify.__name__)
    for name in modules:
        with suppress(Exception), importing():
            importlib.import_module(name)
    gc.freeze()  # A collection in a fork would write to, and so copy, every page of these.


@handles(Fork)
def fork(state: State) -> int:
    descriptor, log = state.channel.descriptors
    state.channel.descriptors.clear()
    parent, child = os.getpid(), os.fork()
    if child == 0:
        os.setsid()
        state.channel.connection.close()
        os.dup2(log, 1)
        os.dup2(log, 2)
        serve(descriptor, parent)
    os.close(descriptor)
    os.close(log)
    return child


@handles(Reap)
def reap(state: State, pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
