"""Greedy `generate` under torchmedic, against eager, llama.cpp and CTranslate2.

All contenders of a workload take turns in one process, and each writes the same number of tokens.
A figure is the median of the rounds. Tokens/s leaves out the time to the first token. "Of memory"
is the weights that a step reads, at their nominal width and that rate, as a share of the speed at
which as many threads read a large tensor. Weights that stay in the CPU's caches can exceed 100%.
"Same" counts the tokens before the text first parts from that of the workload's first row.
"""

import argparse
import copy
import functools
import importlib
import itertools
import json
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from unittest import mock

import torch
import transformers as hf

import torchmedic
from torchmedic.core.machine import cpu_name
from torchmedic.runtime.generation import guesses

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The history of Paris begins long before the Romans came, when a tribe of fishermen settled"
PASSAGE = (
    "The libary opens at nine on weekdays and at ten on Saturdays. Members may borrow up to twelve "
    "books at a time, and may keep each of them for three weeks. Books that are returned late cost "
    "twenty cents a day. The reading room on the second floor is kept quiet, and food is not "
    "alowed there. Children under eight must come with an adult, who may join them for the story "
    "hour that is held every Wednesday afternoon in the garden behind the main building."
)
QUANTIZED = {None: None, "int8-weights": 8, "int8": 8, "int4": 4}
CACHE = Path.home() / ".cache" / "torchmedic-benchmarks"
# Far more than any CPU's caches hold.
MEMORY_BYTES = 2**30


@dataclass(frozen=True)
class Workload:
    title: str
    model: str
    auto: type
    request: Callable[[str], dict]
    tokens: int
    # The module in peers/, and its name in the table.
    peer: tuple[str, str] | None = None
    # Whether it compares guessing with our own steps, and not those with eager.
    guesses: bool = False


def text_request(text: str, name: str) -> dict:
    return dict(hf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))


def edit_request(name: str) -> dict:
    chat = [{"role": "user", "content": f"Repeat this text with its spelling fixed:\n\n{PASSAGE}"}]
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    return dict(
        tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    )


def clip_request(name: str) -> dict:
    """Noise costs what speech does, since the number of tokens is fixed."""
    noise = torch.randn(160_000, generator=torch.Generator().manual_seed(0)).numpy() / 10
    extractor = hf.AutoFeatureExtractor.from_pretrained(name)
    features = extractor(noise, sampling_rate=16_000, return_tensors="pt").input_features
    return {"input_features": features.contiguous(), "language": "en", "task": "transcribe"}


LLAMA_CPP, CTRANSLATE2 = ("llama_cpp_peer", "llama.cpp"), ("ctranslate2_peer", "CTranslate2")
WORKLOADS = {
    "smollm2": Workload(
        "SmolLM2-135M",
        SMOL,
        hf.AutoModelForCausalLM,
        functools.partial(text_request, STORY),
        32,
        LLAMA_CPP,
    ),
    "edit": Workload(
        "SmolLM2-135M, an edit", SMOL, hf.AutoModelForCausalLM, edit_request, 80, guesses=True
    ),
    "whisper": Workload(
        "whisper-tiny",
        "openai/whisper-tiny",
        hf.AutoModelForSpeechSeq2Seq,
        clip_request,
        32,
        CTRANSLATE2,
    ),
    "t5": Workload(
        "T5-small",
        "google-t5/t5-small",
        hf.AutoModelForSeq2SeqLM,
        functools.partial(text_request, f"translate English to German: {PASSAGE[:160]}"),
        32,
        CTRANSLATE2,
    ),
}


@functools.cache
def load(name: str, auto: type):
    return auto.from_pretrained(name).eval()


def by_transformers(model, request: dict, may_guess: bool) -> Callable[[int], list[int]]:
    def generate(count: int) -> list[int]:
        with mock.patch.object(guesses, "MAX_GUESSED", guesses.MAX_GUESSED if may_guess else 0):
            text = model.generate(
                **request, do_sample=False, min_new_tokens=count, max_new_tokens=count
            )
        return text[0, -count:].tolist()

    return generate


def contenders(workload: Workload, threads: int, cache: Path) -> dict:
    """By name: the function that generates, and the bits of a weight."""
    original, request = load(workload.model, workload.auto), workload.request(workload.model)
    own_bits, found = 8 * original.dtype.itemsize, {}
    if not workload.guesses:
        found["eager"] = by_transformers(original, request, False), own_bits
    for quantize, bits in QUANTIZED.items():
        model = torchmedic.optimize(copy.deepcopy(original), quantize=quantize)
        name = f"torchmedic {quantize or ''}".strip()
        found[name] = by_transformers(model, request, False), bits or own_bits
        if workload.guesses:
            found[f"{name}, guessing"] = by_transformers(model, request, True), None
            break
    if workload.peer:
        module, title = workload.peer
        try:
            peer = importlib.import_module(f"peers.{module}")
        except ImportError as error:
            print(f"{title} is left out: {error}", file=sys.stderr)
            return found
        for kind, bits in peer.TYPES.items():
            found[f"{title} {kind}"] = peer.generator(original, request, kind, threads, cache), bits
    return found


def weights_per_step(model, request: dict) -> int:
    """Those of the linear layers that run for the second token."""
    sizes, totals = [], []
    linear = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    hooks = [
        each.register_forward_hook(lambda layer, *_: sizes.append(layer.weight.numel()))
        for each in linear
    ]
    hooks.append(model.register_forward_hook(lambda *_: totals.append(sum(sizes))))
    model.generate(**request, do_sample=False, min_new_tokens=2, max_new_tokens=2)
    for hook in hooks:
        hook.remove()
    return totals[-1] - totals[-2]


def timed(function: Callable, *args):
    start = perf_counter()
    result = function(*args)
    return perf_counter() - start, result


def memory_speed() -> float:
    """Bytes a second, by the fastest of several ways to read."""
    matrix = torch.ones(MEMORY_BYTES // 4 // 1024, 1024)
    readers = [matrix.sum, functools.partial(torch.mv, matrix, torch.ones(1024))]
    return MEMORY_BYTES / min(timed(reader)[0] for reader in readers * 4)


def measure(workload: Workload, threads: int, speed: float, options) -> list[dict]:
    entries, count = contenders(workload, threads, options.cache), options.tokens or workload.tokens
    original = load(workload.model, workload.auto)
    weights = weights_per_step(original, workload.request(workload.model))
    # This makes the graphs, and gets their early checks done. The call above has warmed eager.
    for name, (generate, _) in entries.items():
        if name != "eager":
            for length in (count, 1, 1):
                generate(length)
    firsts, wholes = ({name: [] for name in entries} for _ in range(2))
    texts, first_counts = {}, {}
    for _, (name, (generate, _)) in itertools.product(range(options.rounds), entries.items()):
        seconds, first = timed(generate, 1)
        firsts[name].append(seconds)
        seconds, texts[name] = timed(generate, count)
        wholes[name].append(seconds)
        first_counts[name] = len(first)
        if len(texts[name]) != count:
            raise RuntimeError(f"{name} wrote {len(texts[name])} tokens, and not {count}")
    rows, base = [], next(iter(entries))
    for name, (_, bits) in entries.items():
        first, whole = statistics.median(firsts[name]), statistics.median(wholes[name])
        rate = (count - first_counts[name]) / (whole - first)
        agreements = map(int.__eq__, texts[name], texts[base])
        rows.append(
            {
                "workload": workload.title,
                "threads": threads,
                "contender": name,
                "seconds": whole,
                "speed_up": statistics.median(wholes[base]) / whole,
                "first_token": first,
                "tokens_per_second": rate,
                "share_of_memory": bits and rate * weights * bits / 8 / speed,
                "same_tokens": len(list(itertools.takewhile(bool, agreements))),
                "tokens": count,
                "rounds": wholes[name],
            }
        )
    return rows


def table_line(row: dict) -> str:
    share = f"{row['share_of_memory']:.0%}" if row["share_of_memory"] else ""
    return (
        f"| {row['workload']} | {row['threads']} | {row['contender']} | {row['seconds'] * 1e3:.0f} "
        f"| {row['speed_up']:.2f}x | {row['first_token'] * 1e3:.0f} "
        f"| {row['tokens_per_second']:.1f} | {share} | {row['same_tokens']} of {row['tokens']} |"
    )


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, help="to write, in place of each workload's number")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument(
        "--cache",
        type=Path,
        default=CACHE,
        help="the folder for the peers' converted models",
    )
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    options.cache.mkdir(parents=True, exist_ok=True)
    speeds, rows = {}, []
    print(
        "| workload | threads | contender | call, ms | speed-up | first token, ms | tokens/s "
        "| of memory | same |\n|" + " --- |" * 9
    )
    for threads in options.threads:
        torch.set_num_threads(threads)
        speeds[threads] = memory_speed()
        for name in options.workloads:
            measured = measure(WORKLOADS[name], threads, speeds[threads], options)
            print("\n".join(map(table_line, measured)), flush=True)
            rows += measured
            if options.json:
                results = {"cpu": cpu_name(), "bytes_per_second": speeds, "rows": rows}
                options.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    read = ", ".join(f"{speed / 1e9:.1f} GB/s on {threads}" for threads, speed in speeds.items())
    print(f"\n{cpu_name()}; memory by threads: {read}")


if __name__ == "__main__":
    main()
