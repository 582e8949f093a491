"""`generate` on small random models gives the original's logits and tokens while graphs serve."""

import copy
import functools

import pytest
import torch

import torchmedic
from torchmedic.kernels.native import library
from torchmedic.runtime.serving import graphs

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.skipif(not library.is_available(), reason="needs the native kernels")

VOCABULARY, CONTEXT = 48, 40
TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TOKENS | {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.3,
}
GROUPED = DECODER | {"intermediate_size": 48, "num_key_value_heads": 2}
SEQ2SEQ = TOKENS | {
    "d_model": 32,
    "decoder_start_token_id": 1,
    "init_std": 0.3,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 2 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
}
FAMILIES = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"head_dim": 8},
    "mistral": GROUPED | {"sliding_window": 8},
    "gemma2": GROUPED | {"head_dim": 8, "sliding_window": 8},
    "phi3": GROUPED | {"original_max_position_embeddings": CONTEXT},
    "gpt2": DECODER,
    "gpt_neox": DECODER | {"intermediate_size": 48},
    "opt": DECODER | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
    "bloom": DECODER,
    "t5": TOKENS
    | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
    | {"decoder_start_token_id": 0, "initializer_factor": 2.0},
    "bart": SEQ2SEQ | {"max_position_embeddings": CONTEXT, "forced_eos_token_id": None},
    "whisper": SEQ2SEQ
    | {"num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": CONTEXT}
    | {"begin_suppress_tokens": [3, 4], "suppress_tokens": [5, 6]},
}
DETAILED = {"return_dict_in_generate": True, "output_logits": True}


@pytest.fixture(autouse=True)
def enough_attempts(monkeypatch):
    """A family's tests share one model, which so needs more graphs than come without a wait."""
    monkeypatch.setattr(graphs, "FREE_ATTEMPTS", 100)


class Pair:
    """A model, and a copy of it that torchmedic serves."""

    def __init__(self, family):
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(family, **FAMILIES[family])
        auto = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        self.hears = family == "whisper"
        auto = hf.AutoModelForSpeechSeq2Seq if self.hears else auto
        self.original = auto.from_config(config).eval()
        self.served = torchmedic.optimize(copy.deepcopy(self.original))

    def request(self, *rows):
        """Rows are padded on the left, with zeros."""
        ids = torch.tensor(rows or [[12, 5, 33, 7]])
        if self.hears:
            seeded = torch.Generator().manual_seed(1)
            return {"input_features": torch.randn(len(ids), 8, 12, generator=seeded)}
        return {"input_ids": ids, "attention_mask": (ids != 0).long()}

    def compare(self, story):
        """`story` gets each model, and returns what a call of `generate` did."""
        before = torchmedic.stats(self.served)
        results = []
        for model in self.original, self.served:
            torch.manual_seed(1)
            results.append(story(model))
        expected, got = results
        after = torchmedic.stats(self.served)
        assert torch.equal(got.sequences, expected.sequences)
        torch.testing.assert_close(got.logits, expected.logits, atol=2e-4, rtol=1e-4)
        assert type(got.cache) is type(expected.cache)
        torch.testing.assert_close(held(got.cache), held(expected.cache), atol=2e-4, rtol=1e-4)
        assert after.fallback == before.fallback, after.reasons
        assert after.whole - before.whole == after.fast - before.fast > 0
        return expected

    def generate(self, request, **settings):
        settings = {"max_new_tokens": 6} | DETAILED | settings
        return self.compare(lambda model: model.generate(**request, **settings))


def held(cache):
    if cache is None:
        return []
    layers = getattr(cache, "self_attention_cache", cache).layers
    return [(layer.keys, layer.values) for layer in layers]


made = functools.cache(Pair)


@pytest.fixture(params=FAMILIES)
def pair(request):
    return made(request.param)


def test_greedy_search(pair):
    pair.generate(pair.request(), min_new_tokens=6)


def test_sampling_gives_the_same_tokens_for_a_seed(pair):
    settings = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2}
    pair.generate(pair.request(), do_sample=True, **settings)


def test_a_padded_batch_in_which_one_row_ends_early(pair):
    request = pair.request([0, 0, 5, 9, 40], [7, 21, 3, 44, 11])
    first, second = pair.generate(request, min_new_tokens=6).sequences[:, -6:].tolist()
    end = next(token for token in first[:4] + second[:4] if (token in first) != (token in second))
    ended = pair.generate(request, eos_token_id=end).sequences
    assert sorted((ended[:, -1] == 0).tolist()) == [False, True]


def test_beams(pair):
    pair.generate(pair.request([0, 0, 5, 9, 40], [7, 21, 3, 44, 11]), num_beams=2)


def test_a_context_at_its_limit(pair):
    length = CONTEXT - (2 if pair.original.config.is_encoder_decoder else 4)
    pair.generate(pair.request(), min_new_tokens=length, max_new_tokens=length)


def test_a_cache_that_is_passed_in_cropped_and_used_again(pair):
    def story(model):
        cache, request = hf.DynamicCache(), pair.request()
        name = "input_ids"
        if model.config.is_encoder_decoder:
            cache, name = hf.EncoderDecoderCache(cache, hf.DynamicCache()), "decoder_input_ids"
        settings = {"cache": cache, "min_new_tokens": 4, "max_new_tokens": 4} | DETAILED
        # Whisper's own `generate` is for clips, and it keeps the cache to itself.
        generate = functools.partial(hf.GenerationMixin.generate, model)
        text = generate(**request, **settings).sequences
        earlier = held(cache)
        snapshot = copy.deepcopy(earlier)
        cache.crop(-2)
        text = torch.cat([text[:, :-3], torch.tensor([[17]])], dim=1)
        mask = name.replace("input_ids", "attention_mask")
        result = generate(**request | {name: text, mask: torch.ones_like(text)}, **settings)
        assert result.cache is cache
        torch.testing.assert_close(earlier, snapshot, atol=0, rtol=0)
        return result

    pair.compare(story)


def test_an_interrupt_leaves_the_model_as_it_was(pair):
    def interrupt(input_ids, scores):
        if input_ids.shape[1] == 6:
            raise KeyboardInterrupt
        return scores

    def story(model):
        settings = pair.request() | {"min_new_tokens": 7, "max_new_tokens": 7} | DETAILED
        with pytest.raises(KeyboardInterrupt):
            model.generate(**settings, logits_processor=hf.LogitsProcessorList([interrupt]))
        return model.generate(**settings)

    pair.compare(story)
