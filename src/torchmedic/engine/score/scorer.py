"""Has the original's answers to the real calls saved once, and scores variants against them."""

import logging
import random
import statistics
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torchmedic.catalog.metrics import get_metric, is_users_own
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import GIB
from torchmedic.engine.processes.process import Failure, Process
from torchmedic.engine.session import Session
from torchmedic.records.protocol.score import (
    FingerprintWeights,
    ListRealCalls,
    MeasureHarm,
    SaveReference,
    ScoreCall,
)
from torchmedic.records.run import Finding, Metric, Result, Variant, format_knobs
from torchmedic.records.scores import MinScore, Place, Sample, Score, format_score, summarise
from torchmedic.workloads.workload import Workload

logger = logging.getLogger(__name__)

_HOW_TO_GIVE_INPUTS = (
    "give real inputs with --data FILE, return them with the model from the target's function, "
    "or record a program: torchmedic doctor -- python your_script.py"
)
# A call goes whole to one part, since its samples may be related. With fewer calls than this,
# that would make the parts unequal, so each batch is split.
_FEWEST_CALLS_TO_SPLIT = 10
# However slow the model: one to choose on, and one to report on.
_FEWEST_CALLS = 2
_MOST_SAVED = 2 * GIB


@dataclass
class Scorer:
    session: Session
    workload: Workload
    metric: str
    # None where the scores only inform the user.
    min_score: float | None
    # How many different calls the user gave, of which time may allow only some.
    real_calls: int
    # By request, in a random order: the file of each reference.
    paths: dict[int, str] = field(default_factory=dict)
    # As the original scores against itself. One with nothing to compare, such as an image with no
    # detection, stays, since a variant may find something there.
    samples: dict[Place, Sample] = field(default_factory=dict)
    # What the original took for all of those calls.
    seconds: float = 0.0

    @property
    def is_share(self) -> bool:
        return not is_users_own(self.metric) and get_metric(self.metric).is_share

    @property
    def perfect(self) -> float:
        """1, unless the user's own function has another scale."""
        return statistics.fmean(sample.score for sample in self.samples.values() if sample.count)

    def has_answers(self, places: Iterable[Place]) -> bool:
        return any(self.samples[place].count for place in places)

    def split(self) -> tuple[list[Place], list[Place]]:
        """The samples to choose on, and those that are held out to report on."""
        places = list(self.samples)
        random.Random(self.session.settings.seed).shuffle(places)
        # Dealt in this order, each part gets half of the samples that have an answer.
        places.sort(key=lambda place: not self.samples[place].count)
        requests = list(dict.fromkeys(place.request for place in places))
        if len(requests) < _FEWEST_CALLS_TO_SPLIT:
            return places[1::2], places[::2]
        held_out = set(requests[::2])
        return (
            [place for place in places if place.request not in held_out],
            [place for place in places if place.request in held_out],
        )

    def score(self, process: Process, places: Sequence[Place]) -> Score:
        """Of the variant that `process` holds. May raise a `Failure`."""
        samples: dict[Place, Sample] = {}
        for request, rows in _rows_by_request(places).items():
            found = self.session.call(process, ScoreCall(self.metric, request, self.paths[request]))
            samples |= {Place(request, row): found[row] for row in rows}
        # The user's own function may count hits too, and a run of them has no spread.
        hits = is_users_own(self.metric) and all(s.score in (0, 1) for s in samples.values())
        score = summarise(samples, self.is_share or hits, self.min_score)
        if score.high is None or is_users_own(self.metric):
            return score
        return replace(score, high=min(score.high, 1.0))

    def harm(self, process: Process, places: Sequence[Place]) -> float:
        harms = []
        for request, rows in _rows_by_request(places).items():
            found = self.session.call(process, MeasureHarm(self.metric, request))
            # The harm of a beam search is measured on its texts, which are fewer than its beams.
            harms += [found[row % len(found)] for row in rows]
        return statistics.fmean(harms)

    def describe(self) -> dict[str, Any]:
        """As the run's summary holds it."""
        own = is_users_own(self.metric)
        return {
            "metric": self.metric,
            "min_score": self.min_score,
            "sample": "request" if own else "sample",
            "unit": "request" if own else get_metric(self.metric).unit,
            "batched": any(place.row for place in self.samples),
            "real_calls": self.real_calls,
            "scored_calls": len(self.paths),
        }

    def save_references(self, process: Process, requests: Sequence[int], seconds: float) -> None:
        session, size = self.session, 0
        # The references of the accuracy check need room too.
        began, most = session.clock(), min(_MOST_SAVED, session.disk_room() / 2)
        for request in requests:
            is_enough = session.clock() - began > seconds or size > most
            if is_enough and len(self.paths) >= _FEWEST_CALLS:
                break
            path = session.folder / f"{uuid.uuid4().hex}.pt"
            found = session.call(process, SaveReference(self.metric, request, str(path)))
            self.paths[request] = str(path)
            self.samples |= {Place(request, row): s for row, s in enumerate(found)}
            size += path.stat().st_size if path.exists() else 0
        self.seconds = session.clock() - began


def _rows_by_request(places: Sequence[Place]) -> dict[int, list[int]]:
    rows: dict[int, list[int]] = {}
    for place in places:
        rows.setdefault(place.request, []).append(place.row)
    return rows


def _prepare(
    session: Session, workload: Workload, wanted: MinScore | None, seconds: float
) -> Scorer | None:
    """None without real calls or, if none is `wanted`, without a metric that suits the model."""
    with session.worker_with(workload) as process:
        calls = session.call(process, ListRealCalls())
        metric = wanted.metric if wanted else calls.suitable_metric
        if not calls.distinct or metric is None:
            return None
        session.progress.stage(f"computing references for the metric {metric}")
        least = wanted.value if wanted else None
        scorer = Scorer(session, workload, metric, least, len(calls.distinct))
        shuffled = random.Random(session.settings.seed).sample(calls.distinct, scorer.real_calls)
        scorer.save_references(process, shuffled, seconds)
    logger.info("%d samples in %d calls can be scored", len(scorer.samples), len(scorer.paths))
    return scorer


def scorer_for(session: Session, workload: Workload, wanted: MinScore, seconds: float) -> Scorer:
    """With references for as many calls as `seconds` allow. Raises if no score could be trusted."""
    try:
        scorer = _prepare(session, workload, wanted, seconds)
    except Failure as failure:
        raise failure.as_error(f"--metric {wanted.metric} has no reference: ") from failure
    if scorer is None:
        raise TorchmedicError(
            f"the metric {wanted.metric} needs real inputs, and those of {workload.name} are "
            "random: a score on them would be no evidence",
            _HOW_TO_GIVE_INPUTS,
        )
    if not scorer.has_answers(scorer.samples):
        raise TorchmedicError(
            f"--metric {wanted.metric} finds nothing to compare: the model's output is empty, "
            "zero or masked on every input",
            "give inputs on which the model has an answer",
        )
    if scorer.perfect < wanted.value:
        raise TorchmedicError(
            f"--min-score {wanted.value:g} is out of range: by {wanted.metric}, the model itself "
            f"scores only {format_score(scorer.perfect)}",
            "give a lower --min-score; the function must give better outputs a higher score",
        )
    return scorer


def suggested_scorer(session: Session, workload: Workload, seconds: float) -> Scorer | None:
    """For a user who named no metric. None if there are no real calls, or no metric suits them."""
    try:
        scorer = _prepare(session, workload, None, seconds)
    except Failure as failure:
        logger.info("no metric can be suggested: %s", failure.reason)
        return None
    return scorer if scorer and scorer.has_answers(scorer.samples) else None


def fingerprint(session: Session, workload: Workload) -> str:
    """Of the weights that the workload's model has."""
    try:
        return session.ask(workload, None, FingerprintWeights())
    except Failure as failure:
        opening = f"the weights of {workload.name} could not be read: "
        hint = "give a larger --budget" if failure.code == "out-of-budget" else None
        raise failure.as_error(opening, hint) from failure


def hold_to_score(scorer: Scorer, workload: Workload, variant: Variant, result: Result) -> None:
    """For `check`: add the score to the accuracy check's `result`, and a finding if too low."""
    session = scorer.session
    assert scorer.min_score is not None
    session.progress.stage(f"scoring {format_knobs(variant.knobs)}")
    try:
        with session.worker_with(workload, variant) as process:
            score = scorer.score(process, list(scorer.samples))
    except Failure as failure:
        result.details.pop("passed", None)
        session.finish(result, failure)
        return
    result.metrics["score"] = Metric(score.mean, "")
    result.details["score"] = asdict(score)
    if score.mean < scorer.min_score:
        result.details["passed"] = False
        knobs = session.own_knobs(variant)
        message = (
            f"under {format_knobs(knobs)}, {scorer.metric} is {format_score(score.mean)}, "
            f"where {scorer.min_score:g} is the least allowed"
        )
        evidence = {"score": asdict(score), "result": result.id}
        session.run.findings.append(Finding("low-score", None, knobs, message, evidence))
