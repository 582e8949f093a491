"""Greedy search by llama.cpp, on a Llama of transformers.

Build it for this CPU, since ready-made builds may lack its vector instructions:

  pip install gguf llama-cpp-python --no-binary llama-cpp-python
"""

import ctypes
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
from llama_cpp._logger import set_verbose

# The bits of a weight, leaving out the scales.
TYPES = {"f16": 16, "Q8_0": 8, "Q4_0": 4}
CONTEXT = 512


def write_f16(model, path: Path) -> None:
    """Without a vocabulary, as the benchmark gives and takes token ids."""
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.detach().float().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbours, where transformers rotates the two halves of a head.
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        values = values.astype(np.float16) if values.ndim == 2 else values
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(model, kind: str, folder: Path) -> Path:
    path = folder / f"{Path(model.name_or_path).name}-{kind}.gguf"
    if path.exists():
        return path
    partial = path.with_suffix(".partial")
    if kind == "f16":
        write_f16(model, partial)
    else:
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        source = converted(model, "f16", folder)
        if llama_cpp.llama_model_quantize(bytes(source), bytes(partial), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp could not quantise {source}")
    return partial.replace(path)


def _context(model, kind: str, threads: int, folder: Path):
    set_verbose(False)
    llama_cpp.llama_backend_init()
    path = converted(model, kind, folder)
    weights = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    if not weights:
        raise RuntimeError(f"llama.cpp could not load {path}")
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.n_threads, settings.n_threads_batch = CONTEXT, threads, threads
    return llama_cpp.llama_init_from_model(weights, settings)


def next_tokens(model, texts: list[list[int]], kind: str, threads: int, folder: Path) -> list[int]:
    """The likeliest token after each token of each text."""
    context, found = _context(model, kind, threads, folder), []
    batch = llama_cpp.llama_batch_init(CONTEXT, 0, 1)
    for text in texts:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        batch.n_tokens = len(text)
        for place, token in enumerate(text):
            batch.token[place], batch.pos[place], batch.logits[place] = token, place, True
            batch.n_seq_id[place], batch.seq_id[place][0] = 1, 0
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama.cpp failed to decode")
        shape = len(text), model.config.vocab_size
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(context), shape)
        found += logits.argmax(-1).tolist()
    return found


def generator(model, request: dict, kind: str, threads: int, folder: Path):
    """A function that gives as many new tokens as it is asked for."""
    context = _context(model, kind, threads, folder)
    prompt, config = request["input_ids"][0].tolist(), model.config

    def generate(count: int) -> list[int]:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        given, written = prompt, []
        while len(written) < count:
            tokens = (llama_cpp.llama_token * len(given))(*given)
            if llama_cpp.llama_decode(context, llama_cpp.llama_batch_get_one(tokens, len(given))):
                raise RuntimeError("llama.cpp failed to decode")
            pointer = llama_cpp.llama_get_logits_ith(context, -1)
            logits = np.ctypeslib.as_array(pointer, (config.vocab_size,))
            logits[config.eos_token_id] = -np.inf
            given = [int(logits.argmax())]
            written += given
        return written

    return generate
