"""Workers that run the real operations in the test's own process, to save their start."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest.mock import Mock, patch

import inprocess
import torch
from fakes import FakeLauncher

from torchmedic.commands.bench import measure_cases, plan
from torchmedic.engine.session import Session
from torchmedic.worker.load import raw
from torchmedic.worker.measure import outputs
from torchmedic.worker.sparse import product as sparse


class InlineWorker(inprocess.Worker):
    def close(self):
        super().close()
        raw._FOR_GOOD.close()


class InlineLauncher(FakeLauncher):
    def __init__(self):
        super().__init__(lambda knobs: 0.0)

    def start(self, knobs, fresh, timeout):
        self.workers.append(InlineWorker())
        return self.workers[-1]


@contextmanager
def without_memray():
    """In a process that has loaded as many libraries as this one, it is slow to start."""
    untracked = Mock(side_effect=lambda work: (work(), None))
    with (
        patch.object(outputs, "heap_peak", untracked),
        patch.object(sparse, "heap_peak", untracked),
    ):
        yield


def bench(what, inputs=(), vary=(), params=(), train=False, quick=True, launcher=None, **options):
    """As torchmedic.bench. With no `launcher`, it runs inline and times only three rounds."""
    tracking = nullcontext() if options.pop("heap", False) else without_memray()
    settings, cases, summary = plan(what, inputs, vary, params, train, quick, options)
    if launcher:
        session = Session("bench", settings, launcher, lambda: launcher.now)
    else:
        session = Session("bench", settings, InlineLauncher())
        cases = [replace(case, seconds=0) for case in cases]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with session, tracking:
            session.run.summary |= summary
            measure_cases(session, cases)
    finally:
        torch.set_num_threads(threads)
    return session.run


def benched(run):
    results = [result for result in run.results if result.stage == "bench"]
    cases = list(dict.fromkeys(result.details["case"] for result in results))
    return sorted(results, key=lambda r: (cases.index(r.details["case"]), r.details.get("place")))
