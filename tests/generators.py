"""Tiny generating models with random weights, each with two requests for `generate`."""

import torch
import transformers as hf
from torch import nn

VOCABULARY = 96


def _prompts(**settings):
    settings = {"max_new_tokens": 5, "pad_token_id": 0} | settings
    batch = torch.tensor([[0, 0, 5, 9, 40], [7, 21, 3, 64, 11]])
    prompts = [torch.tensor([[12, 5, 33]]), batch]
    return [{"input_ids": ids, "attention_mask": (ids != 0).long()} | settings for ids in prompts]


def llama(dtype="float32", **settings):
    config = hf.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        initializer_range=0.3,
    )
    model = hf.LlamaForCausalLM(config).bfloat16().to(getattr(torch, dtype))
    for name, weight in model.named_parameters():
        if "norm" in name:
            nn.init.uniform_(weight, 0.5, 1.5)
    return model.eval(), _prompts(**settings)


def gpt2(**settings):
    config = hf.GPT2Config(
        vocab_size=VOCABULARY, n_embd=32, n_layer=1, n_head=2, bos_token_id=1, eos_token_id=2
    )
    model = hf.GPT2LMHeadModel(config)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3)
    return model.eval(), _prompts(**settings)


def t5(**settings):
    config = hf.T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=1,
        num_heads=2,
        decoder_start_token_id=0,
    )
    return hf.T5ForConditionalGeneration(config).eval(), _prompts(**settings)


class OwnLoop(nn.Module):
    """Generates without transformers or a cache, and reads its prompt outside `forward`."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, 16)
        self.reader, self.head = nn.Linear(16, 16), nn.Linear(16, VOCABULARY)
        self.gain = 1.0

    def forward(self, ids, context):
        return self.head(self.table(ids) + context), None

    def generate(self, ids, count):
        context = self.reader(self.table(ids)).mean(1, keepdim=True) * self.gain
        for _ in range(count):
            logits, _ = self(ids, context)
            ids = torch.cat([ids, logits[:, -1].argmax(-1, keepdim=True)], 1)
        return ids


def own_loop():
    return OwnLoop().eval(), [(torch.tensor([[3, 8]]), 4), (torch.tensor([[50, 2, 7]]), 4)]
