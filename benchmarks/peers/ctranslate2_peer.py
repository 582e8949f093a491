"""Greedy search by CTranslate2, on a Whisper or a text-to-text model of transformers."""

from pathlib import Path

import ctranslate2
from transformers import AutoTokenizer

# The bits of a weight, leaving out the scales.
TYPES = {"float32": 32, "int8": 8}
WHISPER_PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def converted(name: str, folder: Path) -> str:
    path = folder / f"{Path(name).name}-ctranslate2"
    if not path.exists():
        partial = path.with_suffix(".partial")
        ctranslate2.converters.TransformersConverter(name).convert(str(partial), force=True)
        partial.replace(path)
    return str(path)


def generator(model, request: dict, kind: str, threads: int, folder: Path):
    """A function that gives as many new tokens as it is asked for."""
    path = converted(model.name_or_path, folder)
    settings = {"device": "cpu", "compute_type": kind, "intra_threads": threads}
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    if "input_features" in request:
        whisper = ctranslate2.models.Whisper(path, **settings)
        features = ctranslate2.StorageView.from_array(request["input_features"].numpy())
        banned = [*model.generation_config.suppress_tokens, tokenizer.eos_token_id]

        def transcribe(count: int) -> list[int]:
            # It writes at most half of `max_length`, and at most what the prompt leaves of it.
            length = max(2 * count, count + len(WHISPER_PROMPT) - 1)
            (result,) = whisper.generate(
                features, [WHISPER_PROMPT], beam_size=1, max_length=length, suppress_tokens=banned
            )
            return result.sequences_ids[0]

        return transcribe
    translator = ctranslate2.Translator(path, **settings)
    source = tokenizer.convert_ids_to_tokens(request["input_ids"][0].tolist())

    def translate(count: int) -> list[int]:
        (result,) = translator.translate_batch(
            [source], beam_size=1, min_decoding_length=count, max_decoding_length=count
        )
        return tokenizer.convert_tokens_to_ids(result.hypotheses[0])

    return translate
