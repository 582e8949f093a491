"""Each call repeats the last one's input and adds a little, as in decoding with no cache.

The work for n tokens then grows with the square of n. A checkpoint's config often has use_cache
off from training, and a loop that is written by hand seldom passes a cache.

Evidence: the recorded calls are replayed in their order, with the steps within `generate`. A layer
repeats work where its input is its last input with more at the end. It fires where half of the
layers' time goes into such positions, or, for a model of transformers, where its cache is faster
and gives the same result.

Cost: the time in those calls or, where no cache could be tried, the share of it that is repeated.

Fix: keep the keys and values, or a recurrent layer's state, and pass only what is new.
"""

from torchmedic.catalog.rules import Evidence, Symptoms
from torchmedic.catalog.rules._wording import at, costing, pays

_LEAST_REPEATED = 0.5
_PASS_A_CACHE = [
    "output = model(new_ids, past_key_values=cache, use_cache=True)  # or: rnn(new_steps, state)",
    "cache = output.past_key_values",
]


def check(evidence: Evidence) -> Symptoms:
    program = evidence.program
    for model in program.models:
        repeated, cure = model.replays.repeated, model.replays.cures.get("recomputed-prefix")
        what = (
            f"{model.name}{at(model.line)} spends {repeated:.0%} of its layers' time on positions "
            "that it has computed before"
        )
        if not (pays(cure) or (repeated >= _LEAST_REPEATED and not cure)):
            continue
        line, seconds = model.line, model.seconds * (1 if cure else repeated)
        fix, code = "keep the model's state between steps, and pass only what is new", _PASS_A_CACHE
        if cure and cure.change == "use_cache=True":
            setting = program.settings.get("use_cache")
            fix = "turn the cache on" + (f"; use_cache is set at {setting}" if setting else "")
            line, code = setting or line, ["model.generate(..., use_cache=True)"]
        yield costing(program, what, line, seconds, fix, code, cure=cure, model=model.name)
