"""A model is built or loaded again for each request.

Making the layers, drawing their weights and reading a checkpoint often take longer than the call.

Evidence: at least twice, a model that was just made or loaded is called with weights that its
process has had before. An ensemble has other weights each time, and a model that trains is left
out.

Cost: the time in constructors and in loading, from the first call on, by samples of the stack.

Fix: load it once, outside the handler or behind a cache.
"""

from torchmedic.catalog.rules import Evidence, Symptoms
from torchmedic.catalog.rules._wording import at, costing, costliest, total

_LEAST_REBUILDS = 2
_CODE = ["@functools.cache", "def load_model(path): ...  # all that builds and loads it"]


def check(evidence: Evidence) -> Symptoms:
    program = evidence.program
    rebuilt = [model for model in program.models if model.rebuilds >= _LEAST_REBUILDS]
    if not rebuilt:
        return
    places = [place for place in program.doing("building") if not place.startup]
    line = costliest(places, lambda place: place.origin or place.line)
    names, times = " and ".join(m.name for m in rebuilt), sum(m.rebuilds for m in rebuilt)
    what = (
        f"the program builds or loads {names} {times:,} more times{at(line)}, with the same weights"
    )
    yield costing(program, what, line, total(places), "load it once, and keep it", _CODE)
