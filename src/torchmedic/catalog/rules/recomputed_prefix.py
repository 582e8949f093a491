"""Each call repeats the last one's input and adds a little, as in decoding with no cache.

The work for n tokens then grows with the square of n. A checkpoint's config often has use_cache
off from training, and a loop that is written by hand seldom passes a cache.

Evidence: the recorded calls are replayed in their order, with the steps within `generate`. A layer
repeats work where its input is its last input with more at the end. It fires where half of the
layers' time goes into such positions, or where use_cache=True is faster and gives the same tokens.

Cost: the time in those calls or, where no cache could be tried, the share of it that is repeated.

Fix: keep the keys and values, or a recurrent layer's state, and pass only what is new.
"""

from collections.abc import Iterator

from torchmedic.catalog.rules import Rule, Symptom
from torchmedic.catalog.rules._code import pays
from torchmedic.catalog.rules._program import at, costing
from torchmedic.records.evidence import Evidence

_LEAST_REPEATED = 0.5
_PASS_A_CACHE = [
    "output = model(new_ids, past_key_values=cache, use_cache=True)  # or: rnn(new_steps, state)",
    "cache = output.past_key_values",
]


def check(evidence: Evidence) -> Iterator[Symptom]:
    program = evidence.program
    for model in program.models:
        repeated, cure = model.replays.repeated, model.replays.cures.get(RULE.name)
        what = (
            f"{model.name}{at(model.line)} spends {repeated:.0%} of its layers' time on positions "
            "that it has computed before"
        )
        if pays(cure):
            setting = program.settings.get("use_cache")
            fix = "turn the cache on" + (f"; use_cache is set at {setting}" if setting else "")
            code = ["model.generate(..., use_cache=True)"]
            yield costing(
                program,
                what,
                setting or model.line,
                model.seconds,
                fix,
                code,
                cure=cure,
                model=model.name,
            )
        elif repeated >= _LEAST_REPEATED and not cure:
            fix = "keep the model's state between steps, and pass only what is new"
            yield costing(
                program,
                what,
                model.line,
                repeated * model.seconds,
                fix,
                _PASS_A_CACHE,
                model=model.name,
            )


RULE = Rule("recomputed-prefix", __doc__, check)
