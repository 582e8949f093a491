"""Causes are found in what ran, however the model spells it, and their cures are checked."""

import math

import pytest
import torch
import torch.nn.functional as F
from profiled import Calls, line_of, profile
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.rnn import pack_padded_sequence

from torchmedic.worker.profile import causes
from torchmedic.worker.profile.patterns import loops
from torchmedic.worker.profile.timer import Timings


@pytest.fixture(autouse=True)
def whatever_the_times(monkeypatch):
    """Every suspect has its cure run, and every operator of these small models is tiny."""
    monkeypatch.setattr(causes, "_LEAST_SHARE", 0)
    monkeypatch.setattr(causes, "_LEAST_SLOWNESS", -math.inf)
    monkeypatch.setattr(loops, "_TINY_CALLS", 10**6)
    torch.manual_seed(0)


def run(function, *inputs):
    return profile(Calls(function).eval(), inputs)


def row(seen, operator):
    (found,) = [row for row in seen.operators if row.operator == operator]
    return found


FUTURE = torch.ones(12, 12, dtype=torch.bool).triu(1)
BIAS = torch.linspace(-2, 2, 2 * 12 * 12).view(2, 12, 12).sin()


def causal(q, k, v):
    return (q @ k.mT / 4).masked_fill(FUTURE, -math.inf).softmax(-1) @ v


def by_einsum(q, k, v):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    scores = torch.einsum("b i h d, b j h d -> b h i j", q, k) * 0.1
    return torch.einsum("bhij,bjhd->bihd", F.dropout(scores.softmax(-1), training=False), v)


def flat_in_place(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(3, 2, 12, 12)
    scores *= 0.25
    scores += BIAS
    return torch.bmm(F.softmax(scores, -1, dtype=torch.float32).view(6, 12, 12), v.flatten(0, 1))


def softmax_by_hand(q, k, v):
    scores = torch.matmul(q * 0.25, k.mT)
    scores = scores + -1e9 * (torch.arange(12) >= 9)
    weights = (scores - scores.max(-1, keepdim=True).values).exp()
    return (weights / weights.sum(-1, keepdim=True)) @ v


def over_columns(q, k, v):
    return v[:, 0].mT @ (k[:, 0] @ q[:, 0].mT / 4).softmax(1)


def added_to(q, k, v):
    q, k, v = q[0], k[0], v[0]
    return torch.baddbmm(BIAS, q, k.mT, alpha=0.25).softmax(-1).bmm(v)


def shared_keys(q, k, v):
    scores = torch.einsum("bhid,bjd->bhij", q, k[:, 0]) / 4
    return torch.einsum("bhij,bjd->bhid", scores.softmax(-1), v[:, 0])


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (causal, "(q, k, v, is_causal=True)"),
        (by_einsum, "(q, k, v, scale=0.1)"),
        (flat_in_place, "(q, k, v, attn_mask=bias) on 4-D tensors"),
        (softmax_by_hand, "(q, k, v, attn_mask=keep, scale=1)"),
        (over_columns, "(q, k, v) on 4-D tensors"),
        (added_to, "(q, k, v, attn_mask=bias) on 4-D tensors"),
        (shared_keys, "(q, k, v)"),
    ],
)
def test_written_out_attention_gets_the_fused_call_that_equals_it(function, call):
    (found,) = run(function, *torch.randn(3, 3, 2, 12, 16)).attention
    assert found.cure.equal and found.cure.error < 1e-5
    assert found.cure.change == f"call F.scaled_dot_product_attention{call}"


def test_attention_is_laid_to_its_line_and_counted_in_every_module():
    model = nn.Sequential(*(Calls(lambda x: causal(x, x, x)) for _ in range(3))).eval()
    (found,) = profile(model, torch.randn(1, 2, 12, 16)).attention
    assert found.line.endswith(line_of(causal, 1)) and found.modules == 3


def test_capped_scores_are_seen_not_to_equal_the_fused_call():
    seen = run(lambda x: (3 * (x @ x.mT / 3).tanh()).softmax(-1) @ x, torch.randn(1, 2, 12, 16))
    assert not seen.attention[0].cure.equal


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.scaled_dot_product_attention(x, x, x),
        lambda x: (x @ x.mT).relu() @ x,
        lambda x: (x @ x.mT).softmax(-1).sum(-2),
        lambda x: ((weights := (x @ x.mT).softmax(-1)) @ x, weights),
    ],
    ids=["fused", "no softmax", "no second product", "returns the weights"],
)
def test_what_the_fused_call_cannot_replace_is_no_attention(function):
    assert run(function, torch.randn(1, 2, 12, 16)).attention == []


class CrossAttention(nn.Module):
    def __init__(self, need_weights):
        super().__init__()
        self.attend, self.need_weights = nn.MultiheadAttention(16, 2), need_weights

    def forward(self, x):
        return self.attend(x[:5], x, x, need_weights=self.need_weights)[0]


def test_torchs_own_attention_is_unfused_only_when_it_is_asked_for_weights():
    (found,) = profile(CrossAttention(True).eval(), torch.randn(12, 2, 16)).attention
    assert found.builtin and found.cure.equal
    assert found.line.endswith(line_of(CrossAttention.forward, 1))
    assert profile(CrossAttention(False).eval(), torch.randn(12, 2, 16)).attention == []


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight.triu() + weight.triu(1).T


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("wrap", "method"),
    [
        (parametrizations.weight_norm, "weight norm"),
        (nn.utils.weight_norm, "weight norm"),
        (parametrizations.spectral_norm, "spectral norm"),
        (nn.utils.spectral_norm, "spectral norm"),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.3), "a pruning mask"),
        (
            lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
            "the parametrization Symmetric",
        ),
    ],
)
def test_each_of_torchs_ways_to_recompute_a_weight_is_named(wrap, method):
    model = nn.Sequential(nn.Linear(8, 8), wrap(nn.Linear(8, 8))).eval()
    seen = profile(model, torch.randn(2, 8))
    assert [(found.module, found.method) for found in seen.recomputed] == [("1", method)]
    assert seen.kept is None


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(8, 8)
        self.scale = scale

    def forward(self, x):
        return F.linear(x, self.weight * self.scale(x))


def test_a_weight_that_is_scaled_by_hand_is_recomputed_unless_the_request_goes_into_it():
    (found,) = profile(Scaled(lambda x: 0.1).eval(), torch.randn(2, 8)).recomputed
    assert found.method == "" and found.line.endswith(line_of(Scaled.forward, 1))
    for scale in (lambda x: x.mean(), lambda x: torch.rand(8), lambda x: torch.zeros(8).add_(x[0])):
        assert profile(Scaled(scale).eval(), torch.randn(2, 8)).recomputed == []


def test_a_cat_that_extends_its_own_result_is_timed_against_writing_into_place():
    def grow(x):
        frames = torch.empty(0)
        for step in range(10):
            frames = torch.concat((frames, x * step), dim=-1)
        return frames

    found = row(run(grow, torch.randn(3, 4)), "concat")
    assert (found.kind, found.calls, found.grows, found.cure.equal) == ("copy", 10, True, True)
    assert not row(
        run(lambda x: [torch.cat([x, x]) for _ in range(10)], torch.ones(4)), "cat"
    ).grows


def test_a_reshape_is_a_copy_only_where_it_copies():
    assert row(run(lambda x: x.T.reshape(-1), torch.ones(3, 4)), "reshape").kind == "copy"
    assert row(run(lambda x: x.reshape(-1), torch.ones(3, 4)), "reshape").kind == "view"


class Positions(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.table = torch.randn(8, dtype=dtype)

    def forward(self, x):
        x = self.fc(x) + self.table
        return (x @ x.T).float()


def test_float64_is_traced_to_the_line_and_the_tensor_that_bring_it_in():
    found = profile(Positions(torch.float64).eval(), torch.randn(4, 8)).promotion
    assert (found.operator, found.source) == ("add", "table")
    assert found.line.endswith(line_of(Positions.forward, 1))
    assert found.cure.equal and 0 < found.cure.error < 1e-5
    assert profile(Positions(torch.float32).eval(), torch.randn(4, 8)).promotion is None
    doubled = Positions(torch.float64).double().eval()
    assert profile(doubled, torch.randn(4, 8).double()).promotion is None


def test_the_cure_for_float64_is_not_tried_on_a_cast(monkeypatch):
    monkeypatch.setattr(Timings, "of", lambda _, sites: 1.0 + any(s[1] == "to" for s in sites))
    found = profile(Positions(torch.float64).eval(), torch.randn(4, 8)).promotion
    assert found.cure.change in ("add in float32", "matmul in float32")


class PerSample(nn.Module):
    def __init__(self, feed_back):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(4, 4), Calls(lambda x: x.tanh() * 2))
        self.feed_back = feed_back

    def forward(self, batch):
        outputs = [batch[0]]
        for sample in batch:
            outputs.append(self.net(sample + outputs[-1] if self.feed_back else sample))
        return torch.stack(outputs)


def test_a_loop_over_samples_is_found_at_its_line_and_timed_as_one_batch():
    found = profile(PerSample(feed_back=False).eval(), torch.randn(40, 4)).tiny
    assert (found.module, found.repeats, found.independent) == ("", 40, True)
    assert found.line.endswith(line_of(PerSample.forward, 3))
    assert found.cure.equal and "net once, on the torch.stack" in found.cure.change


def test_a_recurrence_is_not_told_to_batch_its_steps():
    found = profile(PerSample(feed_back=True).eval(), torch.randn(40, 4)).tiny
    assert (found.repeats, found.independent, found.cure) == (40, False, None)


def test_an_output_that_is_a_small_view_is_found_at_the_line_that_cuts_it():
    def last_step(x):
        steps = x.cumsum(1)
        last = steps[:, -1]
        return {"state": last.unsqueeze(0)}

    found = run(last_step, torch.randn(2, 50, 8)).pinned
    assert (found.path, found.size, found.held) == (".state", 64, 3200)
    assert found.line.endswith(line_of(last_step, 2))


@pytest.mark.parametrize(
    "function",
    [lambda x: (x + 1)[:, 0].clone(), lambda x: x[:, 0], lambda x: ((y := x + 1)[:, 0], y)],
    ids=["a copy", "a view of the input", "returned whole too"],
)
def test_an_output_that_holds_nothing_extra_is_not_pinned(function):
    assert run(function, torch.randn(2, 50, 8)).pinned is None


@pytest.mark.parametrize(
    ("function", "operator"),
    [
        (lambda x: x.argmax(1), "argmax"),
        (lambda x: torch.argmin(x, dim=1, keepdim=True), "argmin"),
        (lambda x: x.topk(2, 1), "topk"),
        (lambda x: x.cumsum(0), "cumsum"),
        (lambda x: x[..., ::2].sigmoid(), "sigmoid"),
    ],
)
def test_another_way_to_write_an_operator_gives_its_result(function, operator):
    assert row(run(function, torch.randn(2, 5, 6, 6)), operator).cure.equal


@pytest.mark.parametrize(
    "rnn",
    [nn.LSTM(4, 6, 2), nn.LSTM(4, 6, bidirectional=True), nn.GRU(4, 6)],
    ids=["lstm", "bidirectional", "gru"],
)
def test_a_packed_sequence_is_named_and_has_a_cure_with_the_same_result(rnn):
    def read(x):
        return rnn(pack_padded_sequence(x, [3, 9, 5], enforce_sorted=False))[0].data

    found = row(run(read, torch.randn(9, 3, 4)), type(rnn).__name__.lower())
    assert found.kernel.endswith("PackedSequence") and found.cure.equal


def expanded(index, rows):
    return index[:, None].expand_as(rows)


@pytest.mark.parametrize(
    "gather",
    [
        lambda h, sources, weights: h[sources] * weights[:, None],
        lambda h, sources, weights: weights.view(-1, 1) * h.index_select(0, sources),
        lambda h, sources, weights: h.gather(0, sources[:, None].repeat(1, 8)),
    ],
)
@pytest.mark.parametrize(
    "scatter",
    [
        lambda out, targets, rows: out.scatter_add_(0, expanded(targets, rows), rows),
        lambda out, targets, rows: out.index_add(0, targets, rows),
        lambda out, targets, rows: out.index_put_((targets,), rows, accumulate=True),
        lambda out, targets, rows: out.scatter_reduce(0, expanded(targets, rows), rows, "sum"),
    ],
)
def test_a_gather_and_scatter_is_run_as_a_sparse_product(gather, scatter):
    def layer(h, edges, weights):
        return scatter(torch.zeros_like(h), edges[0], gather(h, edges[1], weights))

    found = run(layer, torch.randn(20, 8), torch.randint(20, (2, 90)), torch.rand(90)).messages
    assert found.line.endswith(line_of(gather)) and found.cure.equal


@pytest.mark.parametrize(
    "change", [torch.relu, torch.relu_, lambda rows: rows.mul_(2), lambda rows: rows * rows]
)
def test_messages_that_are_more_than_scaled_are_no_sparse_product(change):
    def layer(h, edges):
        return torch.zeros_like(h).index_add_(0, edges[0], change(h[edges[1]]))

    assert run(layer, torch.randn(20, 8), torch.randint(20, (2, 90))).messages is None
