"""Greedy search and sampling. Callbacks get what transformers' loop gives them, in its order."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.generation import utils

from torchmedic.runtime.generation.guesses import Guesser, may_guess
from torchmedic.runtime.generation.processors import quicker
from torchmedic.runtime.generation.steps import Steps
from torchmedic.runtime.generation.stock import is_stock

# The methods whose work our loop does.
_HELPERS = (
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)


def sample(
    theirs: Any,
    source: Any,
    model: Any,
    /,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Takes the arguments of `theirs`, and calls that for whatever our loop does not do."""
    config, processors = generation_config, logits_processor
    is_plain_list = is_stock(type(processors).__call__) and all(
        len(inspect.signature(each.__call__).parameters) <= 2 for each in processors
    )
    if is_plain_list and input_ids.is_cpu:
        processors = utils.LogitsProcessorList(map(quicker, processors))
    if synced_gpus or not is_plain_list or not _is_ordinary(model, input_ids, config, model_kwargs):
        arguments = input_ids, processors, stopping_criteria, config, synced_gpus, streamer
        return theirs(model, *arguments, **model_kwargs)

    is_detailed = config.return_dict_in_generate
    scores: Any = () if is_detailed and config.output_scores else None
    raw_logits: Any = () if is_detailed and config.output_logits else None
    pads = any(hasattr(each, "eos_token_id") for each in stopping_criteria)
    unfinished, has_any_finished = torch.ones(len(input_ids), dtype=torch.long), False

    outputs = model._prefill(input_ids, config, model_kwargs, is_first_iteration=True)
    model_kwargs = model._update_model_kwargs_for_generation(
        outputs, model_kwargs, is_encoder_decoder=model.config.is_encoder_decoder
    )
    logits, steps, guesser = outputs.logits[:, -1], None, None
    del outputs
    try:
        while True:
            logits = processed = logits.to(copy=True, dtype=torch.float32)
            for processor in processors:
                processed = processor(input_ids, processed)
            if scores is not None:
                scores += (processed,)
            if raw_logits is not None:
                raw_logits += (logits,)
            if config.do_sample:
                tokens = torch.multinomial(processed.softmax(-1), num_samples=1).squeeze(1)
            else:
                tokens = processed.argmax(-1)
            if pads and has_any_finished:
                tokens = tokens * unfinished + config._pad_token_tensor * (1 - unfinished)
            input_ids = torch.cat([input_ids, tokens[:, None]], dim=-1)
            unfinished = unfinished & ~stopping_criteria(input_ids, scores)
            if streamer is not None:
                streamer.put(tokens)
            flags = unfinished.tolist()
            if not any(flags):
                break
            has_any_finished = not all(flags)
            if steps is None:
                steps = Steps(model, input_ids, model_kwargs)
                callbacks = [*logits_processor, *stopping_criteria, streamer]
                if scores is None and raw_logits is None and may_guess(steps, config, callbacks):
                    guesser = Guesser(steps, source, stopping_criteria.max_length)
            logits = (guesser or steps).next_logits(input_ids)
    finally:
        if guesser:
            guesser.take_back()
    if streamer is not None:
        streamer.end()
    if not is_detailed:
        return input_ids
    is_encoder_decoder = model.config.is_encoder_decoder
    kind = (
        utils.GenerateEncoderDecoderOutput
        if is_encoder_decoder
        else utils.GenerateDecoderOnlyOutput
    )
    cache = (steps.inputs if steps else model_kwargs)["cache"]
    return kind(sequences=input_ids, scores=scores, logits=raw_logits, cache=cache)


def _is_ordinary(model: Any, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> bool:
    """Whether only the tokens, their positions and their mask change from step to step."""
    cache = model_kwargs.get("cache")
    return (
        all(is_stock(getattr(model, name)) for name in _HELPERS)
        and is_stock(utils.StopCheck.__call__)
        and input_ids.is_cpu
        and model.device.type == "cpu"
        and type(cache) in (utils.DynamicCache, utils.EncoderDecoderCache)
        and not cache.is_compileable  # type: ignore[union-attr]
        and model_kwargs.get("use_cache") is True
        and not any(name.endswith("token_type_ids") for name in model_kwargs)
        and not (config.output_attentions or config.output_hidden_states or config.is_assistant)
        and not model.is_remote_code()
    )
