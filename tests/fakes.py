"""A launcher and a clock for testing the engine without processes."""

import random

import fake_scores
import fake_verify

from torchmedic.core.units import MIB
from torchmedic.engine.processes.process import Pending
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.model_info import ModelInfo
from torchmedic.records.observation import Observation
from torchmedic.records.program import Replays
from torchmedic.records.protocol import load, measure, profile


class FakeLauncher:
    """Workers whose answers come from functions of their knobs, and whose calls move `now`.

    `latency(knobs)` and `growth(knobs)` give seconds and bytes, `faults(knobs, layers)` the names
    of wrong layers. `answers` maps a type of request to a function of the worker and its fields.
    Any of them may raise a Failure. `noise` is drawn for each call, `launch_noise` for each worker.
    """

    def __init__(
        self, latency, growth=None, faults=None, noise=0.0, launch_noise=0.0, answers=None, **info
    ):
        self.launch_noise = launch_noise
        self.latency, self.noise, self.answers = latency, noise, answers or {}
        self.growth = growth or (lambda knobs: 0)
        self.faults = faults or (lambda knobs, layers: [])
        defaults = {"inputs": ["1x3x8x8:float32"], "kinds": {"Conv2d": 1}, "rss": 300 * MIB}
        self.info = ModelInfo(**{"latency": latency({}), **defaults, **info})
        self.base_environment = {}
        self.now, self.workers, self.log = 0.0, [], []
        self.random = random.Random(0)

    def session(self, command="doctor", **options):
        return Session(command, parse_settings(**options), self, lambda: self.now)

    def sent(self, kind):
        """Each request of that type so far, with the worker that got it."""
        return [(worker, request) for worker, request in self.log if isinstance(request, kind)]

    def preload(self, modules):
        pass

    def prepare(self, variants):
        pass

    def settle(self, timeout):
        pass

    def start(self, knobs, fresh, timeout):
        self.now += 1.5 if fresh else 0.1
        self.workers.append(FakeWorker(self, knobs, fresh))
        return self.workers[-1]

    def close(self):
        for worker in self.workers:
            worker.close()


class FakeWorker:
    def __init__(self, launcher, knobs, fresh):
        self.launcher, self.knobs, self.fresh = launcher, knobs, fresh
        self.alive, self.restarted, self.layers = True, False, {}
        self.pace = launcher.random.lognormvariate(0, launcher.launch_noise)

    def send(self, request, descriptors=()):
        self.request = request
        if hasattr(request, "variant"):
            self.layers = request.variant.layers
        self.launcher.log.append((self, request))
        return Pending(self)

    def receive(self, timeout):
        """A request with no answer is a KeyError, which the engine never takes for a result."""
        answer = (ANSWERS | self.launcher.answers)[type(self.request)]
        return answer(self, **vars(self.request))

    def close(self):
        self.alive = False

    def inspect_model(self, workload, knobs):
        self.launcher.now += 1.5
        return self.launcher.info

    def warm_up(self):
        return self.launcher.latency(self.knobs)

    def time_block(self, count, **fields):
        launcher = self.launcher
        each = self.pace * launcher.latency(self.knobs)
        times = [each * launcher.random.lognormvariate(0, launcher.noise) for _ in range(count)]
        launcher.now += sum(times)
        return {"latency": times}

    def read_memory(self):
        growth = self.launcher.growth(self.knobs)
        return {"rss_initial": 300 * MIB, "rss_growth": growth, "rss_peak": 300 * MIB + growth}

    def serve_window(self, seconds, count, **fields):
        count = count or max(1, int(seconds / self.warm_up()))
        times = self.time_block(count)["latency"]
        return measure.Window(times, sum(times))


def always(reply):
    return lambda worker, **fields: reply


ANSWERS = {
    load.Build: always(None),
    load.Rewrite: always(None),
    load.Load: always(0.0),
    load.InspectModel: FakeWorker.inspect_model,
    load.InspectTorch: always({"version": "2.0"}),
    measure.WarmUp: FakeWorker.warm_up,
    measure.TimeBlock: FakeWorker.time_block,
    measure.ServeLargest: always(None),
    measure.ReadMemory: FakeWorker.read_memory,
    measure.ServeWindow: FakeWorker.serve_window,
    measure.ReadFootprint: always(measure.Footprint(own=100 * MIB, files=200 * MIB)),
    measure.InspectOutput: always(measure.OutputInfo(None, 1.0, {})),
    profile.FindMixing: always(None),
    profile.TryCures: always(Replays()),
    profile.Observe: always(profile.Profile(Observation(), [])),
} | fake_verify.ANSWERS
ANSWERS |= fake_scores.ANSWERS
