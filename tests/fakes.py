"""A launcher and a clock for testing the engine without processes."""

import random
from dataclasses import asdict

from torchmedic.core.model_info import ModelInfo
from torchmedic.core.units import MIB
from torchmedic.engine.processes.process import Failure
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings


class FakeLauncher:
    """Workers whose answers come from functions of their knobs, and whose calls move `now`.

    `latency(knobs)` and `growth(knobs)` give seconds and bytes, `faults(knobs, layers)` the names
    of wrong layers. `answers` maps an operation to a function of the worker and its arguments.
    Any of them may raise a Failure.
    """

    def __init__(self, latency, growth=None, faults=None, noise=0.0, answers=None, **info):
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
        self.alive, self.layers = True, {}

    def send(self, op, descriptors=(), **args):
        self.request = op, args
        self.layers = args.get("layers", self.layers)
        self.launcher.log.append((self, op, args))

    def receive(self, timeout):
        op, args = self.request
        if op in self.launcher.answers:
            return self.launcher.answers[op](self, **args)
        if not hasattr(self, "_".join(op.split(".")[-2:])):
            raise Failure("skipped", f"the fake has no {op}")
        return getattr(self, "_".join(op.split(".")[-2:]))(**args)

    def close(self):
        self.alive = False

    def inspection_describe(self, **args):
        self.launcher.now += 1.5
        return asdict(self.launcher.info)

    def variant_load(self, **args):
        return {"setup_time": 0.0}

    variant_build = variant_rewrite = variant_load

    def timing_warm_up(self):
        return self.launcher.latency(self.knobs)

    timing_largest = timing_warm_up

    def timing_block(self, count, **args):
        launcher = self.launcher
        each = launcher.latency(self.knobs)
        times = [each * launcher.random.lognormvariate(0, launcher.noise) for _ in range(count)]
        launcher.now += sum(times)
        return {"latency": times}

    def memory_read(self):
        growth = self.launcher.growth(self.knobs)
        return {"rss_initial": 300 * MIB, "rss_growth": growth, "rss_peak": 300 * MIB + growth}

    def accuracy_elements(self, sizes):
        return {"has_data": False, "elements": dict.fromkeys(sizes, 192)}

    def accuracy_reference(self, **args):
        return {"float64": True, "plain_error": 1e-7, "allowed": 1e-4, "useful": True, "seconds": 0}

    def accuracy_verify(self, **args):
        wrong = self.launcher.faults(self.knobs, self.layers)
        whole = {"error": 0.5 if wrong else 1e-7, "rms": 1e-8, "problem": None}
        faults = [whole | {"module": name, "type": "Conv2d", "allowed": 1e-4} for name in wrong]
        return {"whole": whole, "allowed": 1e-4, "faults": faults}
