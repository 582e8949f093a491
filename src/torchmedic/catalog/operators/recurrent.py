"""LSTM and GRU, on batch x steps x features."""

from functools import partial
from random import Random

from torchmedic.catalog.operators import Layer, Operator, Params, Work, _sizes


def _make(kind: str, p: Params) -> Layer:
    return _sizes.layer(kind, p, input_size=p["input"][2], batch_first=True)


def _work(kind: str, p: Params) -> Work:
    gates, states = (4, 2) if kind == "LSTM" else (3, 1)
    batch, steps, features = p["input"]
    hidden, layers = p["hidden_size"], p["num_layers"]
    width = hidden * (1 + p["bidirectional"])
    weights = gates * width * (features + (layers - 1) * width + layers * hidden)
    others = layers * width * (2 * gates * p["bias"] + states * batch)
    return Work(batch * steps * (features + width) + weights + others, 2 * batch * steps * weights)


def _sample(rng: Random) -> Params:
    return {
        "input": [_sizes.batch(rng), _sizes.size(rng, 9), _sizes.size(rng)],
        "hidden_size": _sizes.size(rng),
        "num_layers": rng.randint(1, 3),
        "bidirectional": _sizes.flip(rng),
        "bias": _sizes.flip(rng),
    }


def _recurrent(kind: str, source: str, shape: list[int], hidden: int, both: bool) -> Operator:
    defaults = {"input": shape, "hidden_size": hidden, "num_layers": 1}
    defaults |= {"bidirectional": both, "bias": True}
    make, work = partial(_make, kind), partial(_work, kind)
    return Operator(kind.lower(), source, defaults, make, work, _sample, [3])


OPERATORS = [
    _recurrent("LSTM", "CRNN's text recogniser", [1, 26, 512], 256, True),
    _recurrent("GRU", "Tacotron's encoder", [1, 100, 128], 128, True),
]
