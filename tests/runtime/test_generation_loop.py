"""Our loop for `generate`, and its guesses, against transformers' loop on the same weights."""

import copy
import functools
import subprocess
import sys

import pytest
import torch

import torchmedic
from torchmedic.kernels.native import library
from torchmedic.records.run import Variant
from torchmedic.runtime.context import TOO_SLOW
from torchmedic.runtime.serving.version import Version
from torchmedic.runtime.tuning import Tuning, tune

hf = pytest.importorskip("transformers", minversion="5.27.1")
steps = pytest.importorskip("torchmedic.runtime.generation.steps")
pytestmark = pytest.mark.skipif(not library.is_available(), reason="needs the native kernels")

PROMPT = torch.tensor([[3, 5, 7, 9, 3, 5, 7, 4]])
NEW = 70
SIZES = {"vocab_size": 12, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES |= {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"intermediate_size": 32, "num_key_value_heads": 2, "initializer_range": 0.08}


@pytest.fixture(autouse=True)
def widths(monkeypatch):
    """How many tokens each step of our loop had."""
    seen, run = [], steps.Steps.run
    monkeypatch.setattr(
        steps.Steps, "run", lambda self, tokens: seen.append(tokens.shape[1]) or run(self, tokens)
    )
    return seen


@pytest.fixture
def replayed(monkeypatch):
    """The first layer's keys after each step that went from graph to graph."""
    seen, step = [], steps.Replay.step

    def noting(self, inputs):
        if (logits := step(self, inputs)) is not None:
            seen.append(self._results[min(self._carried.values())])
        return logits

    monkeypatch.setattr(steps.Replay, "step", noting)
    return seen


def make(family="llama", **settings):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **SIZES | LLAMA | settings)
    auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    original = auto.from_config(config).eval()
    return original, torchmedic.optimize(copy.deepcopy(original))


llamas = functools.cache(make)


def same_results(models, prompt=PROMPT, **settings):
    settings = {"max_new_tokens": NEW, "return_dict_in_generate": True} | settings
    expected, got = (model.generate(prompt, **settings) for model in models)
    assert type(got) is type(expected) and got.keys() == expected.keys()
    assert torch.equal(got.sequences, expected.sequences)
    same_caches(got.cache, expected.cache)
    return got, expected


def same_caches(*caches):
    got, expected = (getattr(each, "self_attention_cache", each).layers for each in caches)
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length()
        torch.testing.assert_close(ours.keys, theirs.keys, atol=1e-4, rtol=0, check_stride=True)
        torch.testing.assert_close(ours.values, theirs.values, atol=1e-4, rtol=0)


def test_another_models_dtype_does_not_take_our_loop_away(widths):
    original, served = make()
    tune(original, Tuning(Variant({"dtype": "bfloat16"})))
    same_results((original, served), max_new_tokens=4)
    assert widths


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_guesses_save_steps_and_change_no_token(family, widths):
    t5 = {"d_kv": 8, "d_ff": 32, "num_decoder_layers": 1, "decoder_start_token_id": 0}
    same_results(make(family, **t5 if family == "t5" else {}))
    assert max(widths) > 1 and len(widths) < NEW * 0.75


def test_a_prompt_that_torch_reads_faster_is_left_to_it_and_guesses_go_on(widths, monkeypatch):
    def is_the_prompts(version, *_):
        return version.trace.graph.nodes[0].meta.shape == PROMPT.shape and not widths

    monkeypatch.setattr(Version, "is_too_slow", is_the_prompts)
    monkeypatch.setattr("torchmedic.runtime.serving.graphs._SECONDS_PER_MODULE", 1e6)
    models = make()
    for _ in range(3):
        models[1].generate(PROMPT, max_new_tokens=1)
    same_results(models)
    stats = torchmedic.stats(models[1])
    assert set(stats.reasons) == {TOO_SLOW} and stats.whole == stats.fast and max(widths) > 1


def test_wrong_guesses_change_no_token(widths):
    same_results(llamas())
    widths.clear()
    same_results(llamas(), no_repeat_ngram_size=6)
    assert sum(widths) > NEW, "some guessed tokens were taken back"


def test_guesses_keep_to_the_padding_and_to_every_length(widths):
    prompt = torch.cat([torch.zeros(1, 3, dtype=torch.long), PROMPT], dim=1)
    for count in (NEW, *range(30, 39)):
        same_results(llamas(), prompt, attention_mask=(prompt != 0).long(), max_new_tokens=count)
    assert max(widths) > 1


def test_an_end_among_guessed_tokens_leaves_the_cache_without_the_rest(widths):
    same_results(llamas())
    for length in range(30, 34):
        widths.clear()
        penalty = {"exponential_decay_length_penalty": (length, 1e9), "eos_token_id": 2}
        got, _ = same_results(llamas(), min_new_tokens=length, **penalty)
        assert got.sequences[0, -1] == 2 and max(widths) > 1


def test_a_guess_beyond_the_context_does_not_fail_a_text_that_ends_within_it(widths):
    models = make("gpt2", max_position_embeddings=60)
    penalty = {"exponential_decay_length_penalty": (50, 1e9), "eos_token_id": 2}
    got, _ = same_results(models, min_new_tokens=50, **penalty)
    assert got.sequences.shape[1] == 60 and max(widths) > 1


class Interrupting(hf.ByT5Tokenizer):
    def decode(self, *_, **__):
        if next(self.countdown) == 0:
            raise KeyboardInterrupt
        return ""


@pytest.mark.parametrize("samples", [False, True])
def test_an_interrupt_leaves_in_the_programs_cache_what_torch_leaves(samples, widths, replayed):
    same_results(llamas())
    widths.clear()
    replayed.clear()
    streamer = hf.TextStreamer(Interrupting())
    settings = {"max_new_tokens": NEW, "streamer": streamer, "do_sample": samples}
    for after in (30, 31):
        caches = [hf.DynamicCache(), hf.DynamicCache()]
        for model, cache in zip(llamas(), caches, strict=True):
            torch.manual_seed(0)
            streamer.tokenizer.countdown = iter(range(after, -1, -1))
            with pytest.raises(KeyboardInterrupt):
                model.generate(PROMPT, cache=cache, **settings)
        same_caches(*caches)
    assert len(replayed) > 30 if samples else max(widths) > 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_cache_grows_in_place_and_comes_back_as_torch_makes_it(mode, replayed):
    prompt = torch.cat([PROMPT, PROMPT * (torch.arange(8) > 2)])
    with mode():
        settings = {"attention_mask": (prompt != 0).long(), "max_new_tokens": 200}
        got, expected = same_results(make(), prompt, **settings)
    assert len(replayed) > 180 and len({each.data_ptr() for each in replayed}) < 10
    ours, theirs = got.cache.layers[0].keys, expected.cache.layers[0].keys
    assert ours._base is None and ours.is_inference() == theirs.is_inference()
    assert ours.untyped_storage().nbytes() == theirs.untyped_storage().nbytes()


def test_a_step_that_its_graph_declines_goes_on_from_the_grown_cache(replayed):
    models = make("gpt2", max_position_embeddings=40)
    caches = [hf.DynamicCache(), hf.DynamicCache()]
    for model, cache in zip(models, caches, strict=True):
        with pytest.raises(IndexError):
            model.generate(PROMPT.repeat(2, 1), max_new_tokens=NEW, cache=cache)
    same_caches(*caches)
    assert len(replayed) > 20


@pytest.mark.parametrize("where", ["forward", "__call__", "instance", "streamer"])
def test_a_patch_around_the_steps_sees_each_of_them(where, monkeypatch, replayed):
    model, prompt, lengths = make()[1], PROMPT.repeat(2, 1), []
    model.generate(prompt, max_new_tokens=20)
    assert replayed
    cache, settings = hf.DynamicCache(), {}
    owner, name = {"instance": (model, "forward")}.get(where, (type(model), where))
    if where == "streamer":
        owner, name, prompt = hf.TextStreamer, "put", PROMPT
        settings["streamer"] = hf.TextStreamer(hf.ByT5Tokenizer())
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def patch(*args, **kwargs):
        lengths.append(cache.get_seq_length())
        return theirs(*args, **kwargs)

    monkeypatch.setattr(owner, name, patch)
    model.generate(prompt, max_new_tokens=20, cache=cache, **settings)
    assert lengths[:20] == [0, *range(8, 27)]


def test_a_tokenizer_among_the_arguments_is_no_obstacle():
    models = make(vocab_size=384)
    same_results(models, stop_strings=["never"], tokenizer=hf.ByT5Tokenizer(), max_new_tokens=12)
    assert torchmedic.stats(models[1]).whole >= 10


def test_a_window_is_not_cropped_once_it_is_full(widths):
    same_results(make("mistral", sliding_window=48))
    assert max(widths) > 1


@pytest.mark.parametrize(
    "settings",
    [
        {"is_causal": False},
        {"max_position_embeddings": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 4.0}},
    ],
)
def test_a_model_whose_result_depends_on_a_steps_length_keeps_its_text(settings, widths):
    same_results(make(**settings))
    assert widths.count(1) >= NEW - 1


def test_hooks_see_each_step(widths):
    models, seen = make(), []
    same_results(models)
    models[1].register_forward_hook(lambda _, __, output: seen.append(output.logits.shape[1]))
    same_results(models)
    assert seen == [1] * NEW


def test_the_programs_callbacks_get_what_they_got_before(widths):
    class Spy:
        def __init__(self):
            self.cache, self.events = hf.DynamicCache(), []

        def note(self, what, *tensors):
            self.events.append((what, self.cache.get_seq_length(), [t.tolist() for t in tensors]))

        def put(self, tokens):
            self.note("put", tokens)

        def end(self):
            self.note("end")

        def process(self, input_ids, scores):
            self.note("process", input_ids)
            return scores

        def stop(self, input_ids, scores):
            self.note("stop", input_ids)
            return torch.tensor([input_ids.shape[1] == 60])

    spies = [Spy(), Spy()]
    for model, spy in zip(llamas(), spies, strict=True):
        callbacks = {"logits_processor": [spy.process], "stopping_criteria": [spy.stop]}
        model.generate(PROMPT, max_new_tokens=NEW, cache=spy.cache, streamer=spy, **callbacks)
    assert spies[0].events == spies[1].events
    assert set(widths) == {1}


@pytest.mark.parametrize(
    "settings",
    [
        {"min_length": 11, "eos_token_id": [2, 3]},
        {"min_new_tokens": 2, "eos_token_id": 2},
        {"suppress_tokens": [3, 99], "begin_suppress_tokens": [4, 11]},
        {"do_sample": True, "top_k": 6, "top_p": 0.6, "num_return_sequences": 3},
    ],
)
def test_our_forms_of_the_processors_give_the_same_scores_and_draws(settings, widths):
    settings |= {"max_new_tokens": 5, "return_dict_in_generate": True, "output_scores": True}
    results = []
    for model in llamas():
        torch.manual_seed(3)
        output = model.generate(PROMPT, **settings)
        results.append((output.sequences, output.scores, torch.rand(1)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    assert widths and results[0][1][0].isinf().any()


@pytest.mark.parametrize(
    "settings",
    [{"output_hidden_states": True}, {"use_cache": False}, {"cache_implementation": "static"}],
)
def test_other_options_take_transformers_loop(settings, widths):
    expected, got = (model.generate(PROMPT, max_new_tokens=3, **settings) for model in make())
    assert torch.equal(got, expected) and not widths


def test_a_patched_helper_is_called_for_each_token(widths, monkeypatch):
    theirs, calls = hf.GenerationMixin.prepare_inputs_for_generation, []

    @functools.wraps(theirs)
    def patch(*args, **kwargs):
        calls.append(1)
        return theirs(*args, **kwargs)

    monkeypatch.setattr(hf.GenerationMixin, "prepare_inputs_for_generation", patch)
    llamas()[1].generate(PROMPT, max_new_tokens=4)
    assert len(calls) == 4 and not widths


def test_a_recipe_gets_our_loop_and_the_original_keeps_its_own(widths):
    original = llamas()[0]
    tuned = tune(original, Tuning(Variant({"kernels": "native"})))
    expected = original.generate(PROMPT, max_new_tokens=4)
    assert not widths
    assert torch.equal(tuned.generate(PROMPT, max_new_tokens=4), expected) and widths


PROGRAM = """
import sys, torch
torch.nn.Linear(2, 2)(torch.ones(2))
assert not any(name.startswith("transformers") for name in sys.modules)
import transformers as hf
model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=1, n_head=1)).eval()
model.generate(torch.tensor([[1, 2]]), max_new_tokens=3)
replay = sys.modules["torchmedic.runtime.generation.replay"].Replay
steps, step = [], replay.step
replay.step = lambda *args: steps.append(1) or step(*args)
for _ in range(200):  # Until the model has used enough time to repay its graphs.
    if not steps:
        model.generate(torch.tensor([[1, 2], [3, 4]]), max_new_tokens=50, min_new_tokens=50)
assert steps
"""


OTHER_RELEASE = """
import sys, torch, torchmedic
import transformers as hf
model = hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=8, n_layer=1, n_head=1)).eval()
hf.GenerationMixin._sample = lambda *args, **kwargs: "their loop"
del sys.modules["transformers.cache_utils"].DynamicSlidingWindowLayer
assert torchmedic.optimize(model).generate(torch.tensor([[1, 2]]), use_cache=False) == "their loop"
"""


def test_another_transformers_need_not_have_what_our_loop_imports():
    result = subprocess.run([sys.executable, "-c", OTHER_RELEASE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_run_serves_the_first_call_and_leaves_the_import_to_the_program():
    command = [sys.executable, "-m", "torchmedic", "run", "--", sys.executable, "-c", PROGRAM]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
