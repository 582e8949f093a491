"""Greedy search and sampling. Callbacks get what transformers' loop gives them, in its order."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.generation import utils
from transformers.tokenization_utils_base import PreTrainedTokenizerBase

from torchmedic.runtime.generation.guesses import Guesser, may_guess
from torchmedic.runtime.generation.processors import most_likely, quicker
from torchmedic.runtime.generation.steps import Steps
from torchmedic.runtime.generation.stock import is_stock
from torchmedic.runtime.interception import as_met_by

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
                tokens = most_likely(processed)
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
                callbacks = [*logits_processor, *stopping_criteria, streamer]
                is_private = all(_only_reads(each) for each in callbacks if each is not None)
                steps = Steps(model, input_ids, model_kwargs, is_private)
                if scores is None and raw_logits is None and may_guess(steps, config):
                    guesser = Guesser(steps, source, stopping_criteria.max_length)
            logits = (guesser or steps).next_logits(input_ids)
    finally:
        if guesser:
            guesser.take_back()
        if steps:
            steps.settle()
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


def _only_reads(callback: Any) -> bool:
    """One of the program's own, or one that calls such, could see the cache or change the model."""
    parts = [part for kind in type(callback).__mro__ for part in vars(kind).values()]
    return (
        type(callback).__module__.startswith("transformers.generation.")
        and all(
            part.__globals__["__name__"].startswith("transformers.")
            for part in parts
            if inspect.isfunction(part)
        )
        and all(
            isinstance(value, PreTrainedTokenizerBase) or not callable(value)
            for value in vars(callback).values()
        )
    )


def _is_ordinary(model: Any, input_ids: Tensor, config: Any, model_kwargs: dict[str, Any]) -> bool:
    """Whether only the tokens, their positions and their mask change from step to step."""
    cache, owners = model_kwargs.get("cache"), map(vars, (model, *type(model).__mro__))
    helpers = [as_met_by(model, own[name]) for own in owners for name in own.keys() & _HELPERS]
    return (
        all(map(is_stock, helpers))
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
