"""The model waits for its data.

A DataLoader fetches each sample by itself and then joins them, which can take longer than the
model does. Workers hide that only if there are cores for them, and have a price of their own.

Evidence: samples of the stack within a DataLoader, a Dataset, pandas or a decoder of images or
sound, from the first call of a model on. Those of a loader's workers say what they are busy with.

Cost: the time that the program itself spends there. A cure is taken to spare two thirds of it.

Fix: it depends on the largest part. Index whole batches of a tensor that is made once; decode in
workers, or once; keep the workers alive, and have no more than there are cores to spare.
"""

from torchmedic.catalog.rules import Evidence, Symptoms
from torchmedic.catalog.rules._wording import at, costing, costliest, total
from torchmedic.records.program import Place, Program

_SPARED = 2 / 3
_ROWS = "fetching and collating samples one by one"
_WHOLE_BATCHES = [
    "for rows in torch.randperm(len(features)).split(batch_size):",
    "    x, y = features[rows], targets[rows]",
]


def _part(place: Place) -> str:
    parts = ("starting workers", "waiting for workers", "indexing a frame", "decoding")
    return next((part for part in parts if part in place.activities), _ROWS)


def _cure(part: str, program: Program) -> tuple[str, list[str]]:
    spare = max(1, program.cores - 1)
    if part == "starting workers":
        fix = "keep the workers between epochs, or do without them"
        return fix, [f"DataLoader(..., num_workers={spare}, persistent_workers=True)  # or 0"]
    if part == "indexing a frame":
        once = "features = torch.from_numpy(frame[columns].to_numpy('float32'))"
        return "make tensors of the frame once, and index whole batches", [once, *_WHOLE_BATCHES]
    if part == "decoding":
        fix = "decode and resize each sample once and keep it, or give that to workers"
        return fix, [f"DataLoader(..., num_workers={spare}, persistent_workers=True)"]
    return "prepare the samples once, as tensors, and index whole batches", _WHOLE_BATCHES


def check(evidence: Evidence) -> Symptoms:
    program = evidence.program
    places = [place for place in program.doing("loading") if not place.startup]
    own = [place for place in places if "in a worker" not in place.activities]
    if not own:
        return
    line, part = costliest(own, lambda place: place.origin or place.line), costliest(own, _part)
    what, blamed, advice = f"the model waits for its data{at(line)}", own, ""
    if part == "waiting for workers":
        blamed = [place for place in program.doing("in a worker") if place.line]
        part, what = costliest(blamed, _part) or _ROWS, f"{what}, from workers"
        advice = f"; the cores leave room for num_workers={max(1, program.cores - 1)}"
    inner = costliest((place for place in blamed if _part(place) == part), lambda place: place.line)
    what += f", mostly for {part}{at(inner) if inner != line else ''}"
    fix, code = _cure(part, program)
    yield costing(program, what, line, total(own), fix + advice, code, spared=_SPARED)
