"""A launcher whose workers are the real worker functions, called in the test's own process."""

from dataclasses import replace

from torchmedic.engine.processes.process import Failure, Pending
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.engine.verify.accuracy import AccuracyCheck
from torchmedic.engine.verify.probes import make_probes
from torchmedic.graph.passes import kernels as graph_kernels
from torchmedic.records.channel import decode, encode
from torchmedic.worker.failures import describe_failure
from torchmedic.worker.routes import answer
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload


class Crash(BaseException):
    """What a planted kernel raises to stand for a segfault."""


class Notes:
    def __init__(self, worker):
        self.worker = worker

    def send(self, message):
        self.worker.notes |= decode(encode(message["note"]))


class Worker:
    restarted = False

    def __init__(self):
        self.state, self.alive, self.notes = State(Notes(self)), True, {}

    def send(self, request):
        self.notes, self.request = {}, decode(encode(request))
        return Pending(self)

    def receive(self, timeout):
        try:
            return decode(encode(answer(self.state, self.request)))
        except Crash:
            self.alive = False
            raise Failure(
                "crashed", "died of SIGSEGV", self.notes | {"signal": "SIGSEGV"}
            ) from None
        except Exception as error:
            found = describe_failure(error, self.state)
            raise Failure(
                found["status"], found["reason"], self.notes | found["details"]
            ) from error

    def close(self):
        self.alive = False


class Launcher:
    def __init__(self, kill_memory=None):
        self.base_environment = {}

    def start(self, knobs, fresh, timeout):
        return Worker()

    def preload(self, modules):
        pass

    prepare = preload

    def close(self):
        pass


def session():
    return Session("check", parse_settings(), Launcher())


def accuracy_check_for(session, name, inputs=(), raw=False, **options):
    workload = Workload(f"planted:{name}", inputs, raw=raw)
    info = session.describe(workload)
    return AccuracyCheck(
        session, workload, info, make_probes(session, workload, info, 1000), **options
    )


def spoil_kernels(monkeypatch, chosen):
    """The kernel of each chosen operation gets weights that are a little too large."""
    operation_of = graph_kernels._operation

    def spoilt(node, dtype, scaled=True):
        operation = operation_of(node, dtype, scaled)
        return replace(operation, weight=operation.weight * 1.01) if chosen(node) else operation

    monkeypatch.setattr(graph_kernels, "_operation", spoilt)
