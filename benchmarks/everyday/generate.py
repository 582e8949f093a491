"""generate.py PROMPTS: 24 greedy tokens after each prompt."""

import sys

import torch
from texts import sentences
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
for sentence in sentences(int(sys.argv[1])):
    inputs = tokenizer(" ".join(sentence.split()[:10]), return_tensors="pt")
    [tokens] = model.generate(**inputs, max_new_tokens=24, do_sample=False)
    print(repr(tokenizer.decode(tokens)))
