"""transformers' `generate` gives the same tokens and logits, and a cache that can be used again."""

import copy

import pytest
import torch
from nets import refusals
from torch import nn

import torchmedic

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:torchmedic")

SIZES = {"vocab_size": 24, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MLP = {"intermediate_size": 24}
GROUPED = MLP | {"num_key_value_heads": 1, "head_dim": 8}
DECODERS = {
    "gpt2": {},
    "llama": GROUPED,
    "qwen3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 6},
    "gemma2": GROUPED | {"sliding_window": 6, "num_hidden_layers": 2},
    "phi": MLP,
    "gpt_neox": MLP,
    "opt": {"ffn_dim": 24},
    "bloom": {},
    "falcon": {},
}
SEQUENCE_TO_SEQUENCE = {
    "t5": {"num_decoder_layers": 1, "d_kv": 8, "d_ff": 24, "decoder_start_token_id": 0},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8},
}
PROMPTS = torch.tensor([[0, 0, 0, 5, 9], [7, 21, 3, 14, 11], [0, 4, 4, 8, 17]])


def pair(family):
    config = hf.AutoConfig.for_model(family, **SIZES | (DECODERS | SEQUENCE_TO_SEQUENCE)[family])
    kind = hf.AutoModelForCausalLM if family in DECODERS else hf.AutoModelForSeq2SeqLM
    twin = kind.from_config(config).eval()
    for weight in twin.parameters():
        nn.init.normal_(weight, float(weight.dim() == 1), 0.3)
    return torchmedic.optimize(copy.deepcopy(twin)), twin


def generate(model, ids, **settings):
    torch.manual_seed(0)
    settings = {"max_new_tokens": 5, "attention_mask": (ids != 0).long()} | settings
    return model.generate(ids, return_dict_in_generate=True, output_logits=True, **settings)


def assert_alike(ours, theirs):
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    assert type(ours.past_key_values) is type(theirs.past_key_values)


@pytest.mark.parametrize("family", DECODERS | SEQUENCE_TO_SEQUENCE)
def test_left_padding_early_ends_sampling_and_beams(family):
    models = pair(family)
    ends = generate(models[1], PROMPTS).sequences[0, -4].item()
    for ids, settings in [
        (PROMPTS, {}),
        (PROMPTS, {"eos_token_id": ends}),
        (PROMPTS[1:, 1:], {"do_sample": True}),
        (PROMPTS[:2], {"num_beams": 2}),
    ]:
        assert_alike(*(generate(model, ids, **settings) for model in models))
    stats = torchmedic.stats(models[0])
    assert stats.whole > 0.7 * (stats.fast + stats.fallback), (stats, refusals(models[0]))


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
def test_a_cache_may_be_passed_in_used_again_and_cropped(family):
    def chat(model):
        cache = hf.DynamicCache()
        first = generate(model, PROMPTS[1:2], past_key_values=cache, min_new_tokens=5)
        assert first.past_key_values is cache
        keys, saved = cache.layers[0].keys, copy.deepcopy(cache)
        outputs = [generate(model, first.sequences, past_key_values=c) for c in (cache, saved)]
        cache.crop(-8)
        other = torch.cat([first.sequences[:, : cache.get_seq_length()], PROMPTS[1:2, :2]], 1)
        outputs.append(generate(model, other, past_key_values=cache))
        return outputs, [keys, cache.layers[0].keys, saved.layers[0].values]

    (ours, our_caches), (theirs, their_caches) = map(chat, pair(family))
    for outputs in zip(ours, theirs, strict=True):
        assert_alike(*outputs)
    torch.testing.assert_close(our_caches, their_caches, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("settings", [{"cache_implementation": "static"}, {"use_cache": False}])
def test_other_caches(settings):
    assert_alike(*(generate(model, PROMPTS, **settings) for model in pair("llama")))
