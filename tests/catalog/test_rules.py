"""The rules, on recorded evidence, so that no test needs a CPU with a particular fault."""

from dataclasses import replace

import pytest

from torchmedic.catalog.knobs import parse_knobs
from torchmedic.catalog.rules import all_rules, diagnose, get_rule
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import MIB
from torchmedic.records.evidence import Evidence, Memory, ThreadGrowth, Trial, split_memory, trials
from torchmedic.records.noise import levels_off, verdict
from torchmedic.records.observation import (
    Attention,
    Cure,
    KernelBuilds,
    LayerProfile,
    Leak,
    Observation,
    OperatorProfile,
    Padding,
    PinnedOutput,
    Promotion,
    RecomputedWeights,
    SparseWeight,
    TinyOperators,
    TrainingMode,
)
from torchmedic.records.program import KeptGraphs, Mixing, Place, Program, Replays, Usage
from torchmedic.records.recording import DEBUGGING
from torchmedic.records.run import Comparison, Metric, Result, Run

CHECKED = [name for name, rule in all_rules().items() if rule.check]
CONV = LayerProfile(
    "conv", "Conv2d", 0.008, 0.8, "oneDNN jit:avx2", 60.0, weights=9000, outputs=9000
)
RELU = LayerProfile("relu", "ReLU", 0.002, 0.2, "torch relu", outputs=9000)
SEEN = Observation(
    [CONV, RELU],
    0.01,
    threads=2,
    peak_gflops=80.0,
    bandwidth=8e9,
    seconds_per_fault=1e-6,
    reorder_share=0.05,
)
MEMORY = Memory(300, 12 * MIB, 400 * MIB, activations=5 * MIB, caches=MIB, free=10 * MIB)
SOUND = Evidence(SEEN, memory=MEMORY, machine={"cores": 2, "affinity": 2, "cpu_quota": None})
CHURN = KernelBuilds(10, 2e-4, 0.02)
GROWN = replace(MEMORY, growth=355 * MIB, caches=36 * MIB, free=310 * MIB, sizes=286)
THREADS = ThreadGrowth(16, 1, 64, growth=355 * MIB, one_thread=20 * MIB, cured=24 * MIB)
KEPT = Leak("head", "history", MIB, 40)
TRAINING = TrainingMode(["drop"], 8 * MIB, 1.25)
CURE = Cure("do it another way", speedup=4.0, error=1e-7, seconds=0.006)
ATTENTION = Attention("block", "net.py:20", 0.006, cure=CURE)
NORMED = RecomputedWeights("conv", "net.py:9", 0.002, method="weight norm")
CAT = OperatorProfile("cat", "net.py:26", "block", "copy", calls=64, seconds=0.005, bytes=64 * MIB)
ARGMAX = OperatorProfile("argmax", "net.py:24", "head", seconds=0.006, bytes=8e6, cure=CURE)
LOOP = TinyOperators("", "net.py:12", 0.008, operators=900, repeats=300, independent=True)
PADDING = Padding("attention_mask", 40, 200, 10_000, 5000, 40, 500, replace(CURE, speedup=1.35))
PINNED = PinnedOutput("", "net.py:15", "", 1536, 393_216)


def seen(conv=None, **changes):
    layers = [replace(CONV, **conv or {}), RELU]
    return replace(SOUND, before=replace(SEEN, layers=layers, **changes))


def tried(evidence, change, speedup, **params):
    low, high = speedup * 0.99, speedup * 1.01
    timing = Comparison("r0", "r1", speedup, low, high, verdict(low, high))
    sides = Result("r0", "w", params), Result("r1", "w", params, change)
    return replace(evidence, trials=[*evidence.trials, Trial(change, *sides, timing)])


def weight(form, density, **seconds):
    sizes = {"asis": 40, "dense": 16, "csr": 16}
    return [SparseWeight("conv", "weight", form, density, seconds, sizes, break_even=0.2)]


def program(model=None, replays=None, **fields):
    usage = Usage("Net", "job.py:9", 100, 6.0, 6.0, replays=Replays(**replays or {}), **model or {})
    return Evidence(program=Program(10.0, 8.0, 1000 * MIB, 2, [usage], **fields))


def cured(rule, speedup, **replays):
    return program(replays={"cures": {rule: replace(CURE, speedup=speedup)}, **replays})


def doing(*activities, startup=False):
    return [Place(3.0, "job.py:4", activities=frozenset(activities), startup=startup)]


FIRES = {
    "unbatched-calls": (cured("unbatched-calls", 4, batch_size=64), None),
    "recomputed-prefix": (program(replays={"repeated": 0.9}), None),
    "rebuilt-model": (program({"rebuilds": 9}, places=doing("building")), None),
    "slow-loading": (program(places=doing("loading")), None),
    "slow-start": (program(overwritten=doing("drawing")), None),
    "kept-graphs": (program(graphs=KeptGraphs(200, 500 * MIB, "job.py:9", "total")), None),
    "dense-gradients": (cured("dense-gradients", 4, tables={"words": 200_000}), None),
    "debug-mode": (
        program({"tools": ["a tracing function"]}, places=[Place(3.0, call=DEBUGGING)]),
        None,
    ),
    "batch-dependent": (program(replays={"mixing": Mixing("neighbours", 0.1, "rnn", True)}), "rnn"),
    "denormal-weights": (seen({"subnormal_weights": 8000}), "conv"),
    "denormal-activations": (seen({"subnormal_outputs": 500}), "conv"),
    "shape-churn": (replace(seen(churn=CHURN), memory=GROWN), None),
    "heap-fragmentation": (replace(SOUND, memory=GROWN), None),
    "thread-growth": (replace(SOUND, memory=GROWN, thread_growth=THREADS), None),
    "memory-leak": (replace(seen(kept=KEPT), memory=replace(MEMORY, kept=300 * MIB)), "head"),
    "layout-thrash": (seen(drops={"shuffle": 0.001}), "shuffle"),
    "slow-dtype": (
        seen({"fallback": True, "gflops": 1.0}, dtype="float16", native=False),
        "conv",
    ),
    "slow-kernel": (seen({"fallback": True, "gflops": 1.0}), "conv"),
    "page-faults": (seen({"faults": 6000, "fallback": True, "gflops": 1.0}), "conv"),
    "oversubscription": (replace(SOUND, workers=2), None),
    "sparse-format": (seen(sparse=weight("coo", 0.5, asis=89, dense=4.5, csr=10.6)), "conv"),
    "training-mode": (seen(training=TRAINING), "drop"),
    "unfused-attention": (seen(attention=[ATTENTION]), "block"),
    "recomputed-weights": (seen(recomputed=[NORMED]), "conv"),
    "copy-heavy": (seen(operators=[CAT]), "block"),
    "python-bound": (seen(tiny=LOOP), ""),
    "padding-waste": (seen(padding=PADDING), None),
    "output-pins-memory": (seen(pinned=PINNED), ""),
}
# Each is a near miss.
QUIET = {
    "unbatched-calls": cured("unbatched-calls", 1.2, batch_size=4),
    "recomputed-prefix": cured("recomputed-prefix", 1.1, repeated=0.9),
    "rebuilt-model": program({"rebuilds": 1}, places=doing("building")),
    "slow-loading": program(places=doing("loading", startup=True)),
    "slow-start": program(places=doing("drawing", startup=True)),
    "kept-graphs": program(graphs=KeptGraphs(200, 2 * MIB, "job.py:9", "total")),
    "dense-gradients": cured("dense-gradients", 1.1, tables={"words": 2000}),
    "debug-mode": program(),
    "batch-dependent": program(replays={"mixing": Mixing("neighbours", 0.1, "rnn", False)}),
    "denormal-weights": seen({"subnormal_weights": 2}),
    "denormal-activations": tried(seen({"subnormal_outputs": 2}), {"denormals": "flush"}, 1.0),
    "shape-churn": replace(seen(churn=replace(CHURN, share=0.5)), memory=replace(MEMORY, sizes=4)),
    "heap-fragmentation": replace(SOUND, memory=replace(GROWN, activations=200 * MIB)),
    # Two large calls at once need what the second thread adds.
    "thread-growth": replace(
        SOUND, thread_growth=ThreadGrowth(2, 2, 8, 400 * MIB, 200 * MIB, 390 * MIB)
    ),
    "memory-leak": replace(seen(kept=KEPT), memory=replace(MEMORY, kept=50 * MIB)),
    "layout-thrash": seen(drops={"shuffle": 0.0001}, reorder_share=0.1),
    "slow-dtype": tried(seen(dtype="bfloat16"), {"dtype": "float32"}, 0.5),
    "slow-kernel": seen({"fallback": True, "gflops": 40.0}),
    "page-faults": seen({"faults": 1500}),
    "oversubscription": replace(seen(threads=1), workers=2),
    "sparse-format": seen(sparse=weight("csr", 0.01, asis=0.5, dense=4.5, csr=0.24)),
    "training-mode": SOUND,
    "unfused-attention": seen(attention=[replace(ATTENTION, cure=replace(CURE, speedup=1.1))]),
    "recomputed-weights": seen(recomputed=[replace(NORMED, seconds=1e-4)]),
    "copy-heavy": seen(operators=[replace(CAT, seconds=0.0015)]),
    "python-bound": seen(tiny=replace(LOOP, repeats=1, operators=250)),
    "padding-waste": seen(padding=replace(PADDING, cure=replace(CURE, speedup=1.02))),
    "output-pins-memory": seen(pinned=replace(PINNED, size=200_000)),
}


@pytest.mark.parametrize("name", CHECKED)
def test_each_rule_fires_alone_on_its_evidence_and_names_the_module(name):
    evidence, module = FIRES[name]
    (finding,) = diagnose(evidence)
    assert (finding.rule, finding.module) == (name, module)
    assert finding.evidence["cost"].keys() == {"seconds", "bytes", "share"}
    for fix in finding.evidence["proposed"]:
        assert parse_knobs(fix, in_recipe=True) == fix


@pytest.mark.parametrize("name", CHECKED)
def test_each_rule_stays_quiet_on_a_near_miss(name):
    assert diagnose(QUIET[name]) == []


@pytest.mark.parametrize(
    ("own", "in_workers", "words"),
    [
        ("indexing a frame", None, "make tensors of the frame once"),
        ("starting workers", "decoding", "keep the workers between epochs"),
        ("waiting for workers", "decoding", "from workers, mostly for decoding"),
    ],
)
def test_the_cure_for_slow_loading_follows_its_largest_part(own, in_workers, words):
    places = doing("loading", own)
    if in_workers:
        places += doing("loading", "in a worker", in_workers)
    (finding,) = diagnose(program(places=places))
    assert words in finding.message and "3.00 s, 30% of the program's time" in finding.message


def test_a_finding_gives_the_line_the_cost_and_the_cure_with_its_gain():
    (finding,) = diagnose(seen(operators=[ARGMAX]))
    assert finding.rule == "slow-kernel"
    assert finding.message == (
        "argmax at net.py:24 (module head) reaches 1.33 of 8.00 GB/s, and takes 6.00 ms, 60% of "
        "the time.\nFix: do it another way. On the recorded tensors that is 4.0x as fast and equal "
        "to 1e-07; an estimated 1.8x for the request."
    )


@pytest.mark.parametrize(
    ("changes", "fires"),
    [
        ({"cure": None}, False),
        ({"cure": None, "bytes": 1e6}, True),
        ({"cure": replace(CURE, equal=False)}, False),
        ({"bytes": 30e6}, False),
        ({"faults": 999, "seconds": 0.0019}, False),
        ({"cure": None, "bytes": 1e6, "kind": "unknown"}, False),
        ({"calls": 100}, False),
        ({"cure": None, "bytes": 500}, False),
    ],
)
def test_an_operator_is_slow_only_against_a_known_limit_or_a_faster_way(changes, fires):
    assert len(diagnose(seen(operators=[replace(ARGMAX, **changes)]))) == fires


def test_a_conv_that_subnormal_weights_slow_down_is_not_called_a_slow_kernel():
    conv = OperatorProfile("conv2d", "", "conv", "product", seconds=0.008, flops=1e6, bytes=1e5)
    assert [f.rule for f in diagnose(seen(operators=[conv]))] == ["slow-kernel"]
    decayed = seen({"subnormal_weights": 8000}, operators=[conv])
    assert [f.rule for f in diagnose(decayed)] == ["denormal-weights"]


def test_a_busy_machine_does_not_make_a_kernel_slow():
    slow = {"fallback": True, "gflops": 8.0}
    assert diagnose(seen(slow)) and not diagnose(seen(slow, contention=2.0))


def test_a_cure_that_gives_another_result_is_never_offered_as_faster():
    wrong = replace(CURE, equal=False, error=0.3)
    assert diagnose(seen(attention=[replace(ATTENTION, cure=wrong)])) == []
    (finding,) = diagnose(seen(padding=replace(PADDING, cure=wrong)))
    assert "changes a sample's outputs by 3e-01" in finding.message
    assert "as fast" not in finding.message


def test_float64_is_reported_once_with_the_tensor_that_brings_it_in():
    promotion = Promotion("", "net.py:7", 0.006, "add", "table")
    (finding,) = diagnose(seen(promotion=promotion, operators=[replace(CAT, operator="to")]))
    assert finding.rule == "copy-heavy"
    assert "add at net.py:7, through table" in finding.message
    assert finding.message.endswith("Fix: make table float32.")


def test_a_knob_that_would_do_nothing_is_neither_advised_nor_proposed():
    idle = {"hugepages=on": "the kernel lacks them"}
    (finding,) = diagnose(replace(FIRES["page-faults"][0], idle=idle))
    assert finding.message.endswith("Try allocator=glibc-tuned.")
    idle |= dict.fromkeys(["allocator=glibc-tuned", "allocator=tcmalloc"], "not installed")
    (finding,) = diagnose(replace(FIRES["page-faults"][0], idle=idle))
    assert finding.message.endswith("hugepages=on cannot help: the kernel lacks them.")
    assert (finding.knobs, finding.evidence["proposed"]) == ({}, [])


def test_a_model_that_could_not_be_profiled_gets_no_finding():
    assert diagnose(Evidence()) == []


def test_subnormals_that_cost_nothing_here_are_still_reported_for_other_cpus():
    (finding,) = diagnose(tried(FIRES["denormal-weights"][0], {"denormals": "flush"}, 1.0))
    assert finding.evidence["cost"]["seconds"] == 0
    assert "8,000 of 9,000" in finding.message and "other CPUs pay" in finding.message


def test_a_few_subnormals_count_where_flushing_is_faster():
    (finding,) = diagnose(tried(seen({"subnormal_weights": 2}), {"denormals": "flush"}, 4.0))
    assert finding.evidence["cost"]["seconds"] == pytest.approx(0.0075)


def test_a_lucky_trial_of_the_search_is_no_cost_unless_the_recipe_bears_it_out():
    evidence = tried(FIRES["denormal-weights"][0], {"denormals": "flush"}, 1.25)
    (trial,) = evidence.trials
    trial.new.stage = "search"
    assert diagnose(evidence)[0].evidence["cost"]["share"] == 0
    evidence = replace(evidence, trials=[replace(trial, in_recipe=True)])
    assert diagnose(evidence)[0].evidence["cost"]["share"] == pytest.approx(0.2)


def test_findings_are_ranked_by_measured_cost():
    evidence = seen({"subnormal_weights": 8000, "faults": 5000})
    for speedup, first in [(1.2, "page-faults"), (5.0, "denormal-weights")]:
        findings = diagnose(tried(evidence, {"denormals": "flush"}, speedup))
        assert len(findings) == 2 and findings[0].rule == first


def test_only_what_the_recipe_holds_is_called_a_fix():
    evidence = tried(FIRES["page-faults"][0], {"allocator": "glibc-tuned"}, 2.0)
    assert "helps, but is not in the recipe" in diagnose(evidence)[0].message
    (finding,) = diagnose(replace(evidence, recipe={"allocator": "glibc-tuned", "fuse": "on"}))
    assert finding.knobs == {"allocator": "glibc-tuned"}
    assert finding.message.endswith("Fix: allocator=glibc-tuned, in the recipe.")


def test_reorders_are_thrash_and_so_is_a_drop():
    evidence = seen(reorder_share=0.3, drops={"mix": 0.001})
    assert [(f.module, f.evidence["cost"]["share"]) for f in diagnose(evidence)] == [
        (None, 0.3),
        ("mix", pytest.approx(0.1)),
    ]


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        ({"cores": 64, "affinity": 64, "cpu_quota": 2.5}, "cgroup quota allows 2.5"),
        ({"cores": 64, "affinity": 2, "cpu_quota": None}, "affinity mask has 2"),
    ],
)
def test_oversubscription_names_the_tightest_limit(machine, words):
    (finding,) = diagnose(replace(seen(threads=32), machine=machine))
    assert words in finding.message and finding.knobs == {"threads": 2}


def test_a_lone_workers_trial_does_not_price_several_workers():
    lone = tried(replace(SOUND, workers=2), {"threads": 1}, 0.6)
    assert diagnose(lone)[0].evidence["fair"] is None
    both = tried(lone, {"threads": 1}, 30.0, workers=2)
    assert "30.0x as fast" in diagnose(both)[0].message


def test_a_heavily_pruned_dense_weight_is_sent_to_csr_with_the_break_even_density():
    (finding,) = diagnose(seen(sparse=weight("dense", 0.01, asis=4.5, dense=4.5, csr=0.24)))
    assert finding.knobs == {"weights": "csr"} and "breaks even at 20%" in finding.message


def test_a_trial_that_took_a_knob_out_counts_as_a_trial_of_that_knob():
    full, rest = Result("r0", "w", knobs={"cache": 16, "fuse": "on"}), Result("r1", "w")
    rest.knobs = {"fuse": "on"}
    timing = Comparison("r0", "r1", 0.5, 0.4, 0.6, "slower")
    (trial,) = trials(Run("doctor", results=[full, rest], comparisons=[timing]))
    assert (trial.change, trial.lost_share) == ({"cache": 16}, 0.5)


def test_memory_is_split_into_kept_tensors_caches_and_free_heap():
    sizes = {"rss_initial": 300, "rss_end": 700, "rss_growth": 410, "live_growth": 136}
    replay = Result("r0", "w", metrics={k: Metric(v * MIB, "B") for k, v in sizes.items()})
    replay.metrics["requests"] = Metric(100, "")
    memory = split_memory(replay, replace(SEEN, kept=KEPT))
    assert (memory.kept, memory.caches, memory.free) == (100 * MIB, 36 * MIB, 264 * MIB)
    del replay.metrics["live_growth"]
    assert split_memory(replay, SEEN).free is None


def test_a_curve_levels_off_only_if_its_last_quarter_is_flat():
    assert levels_off([min(i, 30) * MIB for i in range(100)], 0) is True
    assert levels_off([i * MIB for i in range(100)], 0) is False
    assert levels_off([0, MIB], 0) is None


@pytest.mark.parametrize("rule", all_rules().values(), ids=all_rules())
def test_each_rule_has_a_page_and_a_row_in_the_manual(rule, request):
    assert "\nEvidence: " in rule.page and "\nFix: " in rule.page
    assert f"| `{rule.name}` |" in (request.config.rootpath / "docs" / "rules.md").read_text()


def test_explain_shows_a_page_and_suggests_the_nearest_rule(cli):
    assert "hugepages=on" in cli("explain", "Page_Faults").stdout
    with pytest.raises(TorchmedicError, match="did you mean 'shape-churn'"):
        get_rule("shapechurn")
