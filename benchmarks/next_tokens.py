"""The share of SmolLM2's next tokens that each precision keeps, here and in llama.cpp.

Each reads the same real text. Its likeliest token after each place is compared with that of the
model in float32.
"""

import copy

import torch
import transformers as hf
from everyday.texts import sentences
from generation import CACHE, QUANTIZED, SMOL
from peers import llama_cpp_peer

import torchmedic

TEXTS, TOKENS = 8, 256


@torch.no_grad()
def next_tokens(model, texts: torch.Tensor) -> torch.Tensor:
    return torch.cat([model(text[None], use_cache=False).logits[0].argmax(-1) for text in texts])


def main() -> None:
    hf.logging.set_verbosity_error()
    CACHE.mkdir(parents=True, exist_ok=True)
    model = hf.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()
    tokens = hf.AutoTokenizer.from_pretrained(SMOL)(" ".join(sentences(200))).input_ids
    texts = torch.tensor(tokens[: TEXTS * TOKENS]).view(TEXTS, TOKENS)
    expected, found = next_tokens(model, texts), {}
    for quantize in filter(None, QUANTIZED):
        served = torchmedic.optimize(copy.deepcopy(model), quantize=quantize)
        found[f"torchmedic {quantize}"] = next_tokens(served, texts)
        if torchmedic.stats(served).whole != TEXTS:
            raise RuntimeError(f"some calls were not in {quantize}: {torchmedic.stats(served)}")
    for kind in llama_cpp_peer.TYPES:
        arguments = texts.tolist(), kind, torch.get_num_threads(), CACHE
        found[f"llama.cpp {kind}"] = torch.tensor(llama_cpp_peer.next_tokens(model, *arguments))
    print(f"| of {len(expected):,} next tokens | kept |\n| --- | --- |")
    for name, got in found.items():
        print(f"| {name} | {(got == expected).float().mean():.1%} |")


if __name__ == "__main__":
    main()
