"""Programs are recorded and their calls replayed, with no search. `# NAME` marks a line to find."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from torchmedic.catalog.rules import diagnose
from torchmedic.commands.program import recorded
from torchmedic.engine.program.replays import cures_to_try
from torchmedic.engine.program.usage import program_of
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.records.evidence import Evidence
from torchmedic.records.recording import RECORDED
from torchmedic.worker.load import variant
from torchmedic.worker.profile.mixing import find_mixing
from torchmedic.worker.profile.whole_calls import try_cures
from torchmedic.worker.state import State
from torchmedic.workloads.workload import Workload

HEAD = """
import functools, sys, time
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

torch.set_num_threads(1)
torch.manual_seed(0)

def named(name, *layers):
    return type(name, (nn.Sequential,), {})(*layers).eval()

def mlp(name, width=32):
    return named(name, nn.Linear(8, width), nn.Tanh(), nn.Linear(width, 8))
"""

CALLS = """
torch.set_grad_enabled(False)

class Texts(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 16), nn.Linear(16, 3)

    def forward(self, ids, mask):
        return self.head((self.words(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))

class Unmasked(Texts):
    def forward(self, ids, mask):
        return self.head(self.words(ids).mean(1))

class Masked(Texts):
    pass

class Rows(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.lift = nn.Linear(8, 8)
        self.rnn = nn.GRU(8, 8, batch_first=batch_first)  # Across
        self.eval()

    def forward(self, x):
        return self.rnn(self.lift(x))[0][:, -1]

class Across(Rows): pass
class Apart(Rows): pass
class OneSize(Rows): pass

class TimeFirst(Rows):
    def forward(self, x):
        return self.rnn(x)[0]

class Numbered(Rows):
    def forward(self, x):
        return self.lift(x + torch.arange(len(x))[:, None, None]).mean(1)

class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.rnn = nn.Embedding(50, 32), nn.GRU(32, 32, batch_first=True)
        self.head = nn.Linear(32, 50)

    def forward(self, ids, state=None):
        steps, state = self.rnn(self.words(ids), state)
        return self.head(steps), state

class Cached(Decoder): pass

class Writer(Decoder):
    def generate(self, ids):
        for _ in range(12):
            ids = torch.cat([ids, self(ids)[0][:, -1:].argmax(2)], 1)
        return ids

single, answers = mlp("Single"), []
for row in torch.randn(40, 8):
    row = single(row)  # Single
    answers.append(row)

texts = Texts().eval()
def score(length):
    ids = torch.randint(1, 50, (1, length))
    return texts(ids=ids, mask=torch.ones_like(ids))  # Texts
scores = [score(3 + number % 9) for number in range(40)]

batched = mlp("Batched")
for _ in range(40):
    batched(torch.randn(16, 8))

rolled, window = mlp("Rolled"), torch.randn(1, 8)
for _ in range(40):
    window = torch.cat([window[:, 1:], rolled(window)[:, :1]], 1)

decoder, ids = Decoder().eval(), torch.randint(50, (1, 20))
for _ in range(12):
    ids = torch.cat([ids, decoder(ids)[0][:, -1:].argmax(2)], 1)  # Decoder
cached, state = Cached().eval(), None
for _ in range(12):
    logits, state = cached(ids, state)
    ids = logits[:, -1:].argmax(2)
Writer().eval().generate(torch.randint(50, (1, 20)))  # Writer

clips = torch.randn(22, 5, 8)
for model in Across(False), Apart(True), TimeFirst(False), Numbered(True):
    for part in clips.split(8):
        model(part)  # Numbered
OneSize(False)(clips)

for model in Unmasked().eval(), Masked().eval():
    for width in 6, 9:
        mask = (torch.arange(width) < torch.tensor([[2], [width], [4]])).long()
        model(torch.randint(1, 50, (3, width)) * mask, mask)  # Unmasked

wide = named("Wide", nn.Conv2d(8, 32, 3), nn.Conv2d(32, 32, 3))
wide.to(torch.float64)  # Wide
wide(torch.from_numpy(np.random.default_rng(0).random((2, 8, 48, 48))))
"""

AROUND = """
class Slow(nn.Linear):
    def reset_parameters(self):
        for _ in range(150):
            self.weight.data.normal_()  # drawn

def build(name):
    return named(name, Slow(512, 512))

torch.save(build("Saved").state_dict(), "weights.pt")
kept = build("Kept")
loaded = build("Loaded")
loaded.load_state_dict(torch.load("weights.pt"))  # loaded

def load(name):
    model = build(name)
    model.load_state_dict(torch.load("weights.pt"))
    return model

def handle(x):
    model = load("Rebuilt")  # rebuilt
    return model(x)

class Photos(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        time.sleep(0.15)  # fetched
        return torch.zeros(512)

def serve():
    for batch in DataLoader(Photos(), 2, num_workers=int(sys.argv[1])):  # waits
        kept(batch), loaded(batch)
    for _ in range(4):
        handle(torch.zeros(2, 512))
    for _ in range(4):
        named("Ensemble", nn.Linear(4, 4))(torch.zeros(2, 4))

with torch.no_grad():
    serve()
"""

TRAINING = """
class Topics(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(100_000, 16)  # Topics
        self.head = nn.Linear(16, 100_000 if type(self) is Tied else 4, bias=False)
        if type(self) is Tied:
            self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head(self.words(ids).mean(1))

class Tied(Topics): pass

def train(model, x, steps):
    optimizer = torch.optim.Adam(model.train().parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

for model in Topics(), Tied():
    train(model, torch.randint(100_000, (2, 5)), 2)

cell = mlp("Cell", 2048)
for _ in range(2):
    state = torch.zeros(64, 8)
    for _ in range(40):
        state = cell(state)
    state.sum().backward()
del state

class Meter:
    def __init__(self):
        self.history = []

    def evaluate(self, model):
        error = model(torch.randn(1024, 8)).square().mean()
        self.history.append(error)  # kept

meter, judged = Meter(), mlp("Judged", 1024)
for _ in range(34):
    meter.evaluate(judged)

with torch.autograd.detect_anomaly():  # anomaly
    train(mlp("Debugged"), torch.randn(4, 8), 3)
"""


def examine(folder, source, *arguments):
    source = HEAD + source
    (folder / "job.py").write_text(source)
    replays, threads = {}, torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch, Session("doctor", parse_settings()) as session:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        torch.set_num_threads(1)
        with recorded(session, [sys.executable, "job.py", *arguments]) as recording:
            for model in recording.models:
                state = State(None)
                variant.build(state, Workload(RECORDED + model.manifest, train=model.trains))
                mixing = None if model.trains else find_mixing(state)
                request = vars(cures_to_try(recording, model)) | {"seconds": 0.2}
                replays[model.name] = replace(try_cures(state, **request), mixing=mixing)
            program = program_of(recording, replays)
    torch.set_num_threads(threads)
    lines = {
        line.rpartition("# ")[2]: f"job.py:{number}"
        for number, line in enumerate(source.splitlines(), 1)
        if "# " in line
    }
    findings = diagnose(Evidence(program=program))
    return SimpleNamespace(
        of=lambda rule: [finding for finding in findings if finding.rule == rule],
        lines=lines,
        program=program,
        replays=replays,
        summary=session.run.summary["program"],
    )


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return examine(tmp_path_factory.mktemp("calls"), CALLS)


@pytest.fixture(scope="module", params=["0", "1"], ids=["no worker", "a worker"])
def around(tmp_path_factory, request):
    return examine(tmp_path_factory.mktemp("around"), AROUND, request.param)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return examine(tmp_path_factory.mktemp("training"), TRAINING)


@pytest.mark.parametrize(
    ("rule", "models"),
    [
        ("unbatched-calls", ["Single", "Texts"]),
        ("recomputed-prefix", ["Decoder", "Writer"]),
        ("batch-dependent", ["Across", "Numbered", "Unmasked"]),
        ("slow-dtype", ["Wide"]),
    ],
)
def test_a_rule_names_just_the_models_that_are_called_that_way_with_their_lines(
    calls, rule, models
):
    found = {finding.evidence["model"]: finding.evidence["line"] for finding in calls.of(rule)}
    assert found == {name: calls.lines[name] for name in models}


def test_samples_of_several_lengths_are_batched_with_padding(calls):
    cure = calls.replays["Texts"].cures["unbatched-calls"]
    assert cure.change == "padded batches" and cure.equal
    assert calls.replays["Texts"].batch_size in (4, 16)


def test_rows_that_mix_are_no_finding_unless_the_calls_show_that_they_are_samples(calls):
    for name in "OneSize", "TimeFirst":
        assert calls.replays[name].mixing.error > 0.01 and not calls.replays[name].mixing.shown
    assert calls.replays["Apart"].mixing is calls.replays["Masked"].mixing is None
    assert calls.replays["Across"].mixing.module == "rnn"
    assert calls.replays["Unmasked"].mixing.cause == "padding"


def test_a_model_that_is_loaded_for_each_request_is_named_and_an_ensemble_is_not(around):
    [finding] = around.of("rebuilt-model")
    assert finding.evidence["line"] == around.lines["rebuilt"]
    assert "Rebuilt 3 more times" in finding.message and "Ensemble" not in finding.message


def test_the_wait_for_data_is_traced_to_the_loop_and_to_the_line_that_fetches(around):
    [finding] = around.of("slow-loading")
    assert finding.evidence["line"] == around.lines["waits"]
    # On a busy machine, starting the worker may take longer than all that it fetches.
    assert around.lines["fetched"] in {place.line for place in around.program.doing("loading")}


def test_only_random_weights_that_a_checkpoint_replaces_are_wasted(around):
    [finding] = [found for found in around.of("slow-start") if "random" in found.message]
    assert f"drawn at {around.lines['drawn']}" in finding.message
    assert f"overwritten at {around.lines['loaded']}" in finding.message
    # Three models are drawn before the first call, and one of them is loaded.
    drawn = f"self.weight.data.normal_ at {around.lines['drawn']} in Slow.reset_parameters()"
    assert finding.evidence["cost"]["seconds"] < around.summary["time"]["startup_places"][drawn]


def test_a_large_table_is_sent_to_sparse_gradients_unless_a_linear_layer_shares_it(training):
    [finding] = training.of("dense-gradients")
    assert finding.evidence["line"] == training.lines["Topics"]
    assert "100,000 rows of module words" in finding.message and "SparseAdam" in finding.message


def test_graphs_that_no_backward_pass_needs_are_traced_to_what_holds_them(training):
    [finding] = training.of("kept-graphs")
    assert finding.message.startswith(f"self.history at {training.lines['kept']} keeps")
    assert 33 <= finding.evidence["count"] <= 36
    assert training.summary["memory"]["peak"] - training.summary["memory"]["first"] > 100e6


def test_anomaly_detection_is_named_with_the_line_that_turns_it_on(training):
    [finding] = training.of("debug-mode")
    assert finding.evidence["line"] == training.lines["anomaly"]
    debugged = [name for name, found in training.replays.items() if "debug-mode" in found.cures]
    assert debugged == ["Debugged"]
