"""The inputs of a Hugging Face model: default shapes, and real samples through its processor."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchmedic.core.errors import TorchmedicError
from torchmedic.runtime.structure import dtype_name
from torchmedic.worker.failures import summarise
from torchmedic.worker.load.preprocessing import Kind, Preprocessing

_KINDS: dict[str, Kind] = {
    "input_ids": "text",
    "pixel_values": "images",
    "input_values": "audio",
    "input_features": "audio",
}
_LOADED_BY = {
    "text": "AutoTokenizer",
    "images": "AutoImageProcessor",
    "audio": "AutoFeatureExtractor",
}
_DEFAULT_TOKENS = 128
_DEFAULT_DECODER_TOKENS = 16
# Filter banks come at this rate, and the default audio lasts a second.
_FRAMES_PER_SECOND = 100
# A tokenizer that knows no limit gives a huge number in its place.
_NO_TOKEN_LIMIT = 10**9


class HuggingFaceInputs:
    def __init__(self, transformers: Any, name: str, model: Any) -> None:
        self._transformers, self._name, self._model = transformers, name, model
        self._config = model.config
        self._takes = inspect.signature(model.forward).parameters
        self._vision = getattr(self._config, "vision_config", None) or getattr(
            self._config, "encoder", self._config
        )
        self._processors: dict[Kind, Any] = {}

    def default_inputs(self) -> list[str]:
        """As `--input` texts. Empty for a model that takes neither text, images nor audio."""
        names = self._main_names()
        inputs = [text for name in names for text in self._default_for(name)]
        if "input_ids" in names and "attention_mask" in self._takes:
            inputs.append(f"attention_mask={self._shape_in_config('input_ids')}")
        if names and self._needs_decoder_input():
            inputs.append(f"decoder_input_ids=1x{_DEFAULT_DECODER_TOKENS}:int64")
        return inputs

    def preprocessing(self, kind: Kind, method: str) -> Preprocessing | None:
        kinds = [_KINDS[name] for name in self._main_names()]
        if kind not in kinds or (kind == "images" and self._frames()):
            return None
        others = [other for other in kinds if other != kind]
        fixed: dict[str, Tensor] = {}
        for other in others:
            fixed |= self._encode(other, [self._made_up_sample(other)])
        remarks = [f"For its {other}, the model gets one made-up sample." for other in others]
        starts_decoder = method == "forward" and self._needs_decoder_input()
        if starts_decoder:
            remarks.append(
                "The decoder gets only its start token, as in the first step of decoding."
            )

        def encode(samples: Sequence[Any], lengths: range | None) -> dict[str, Any]:
            arguments = self._encode(kind, samples, lengths) | fixed
            if starts_decoder:
                arguments["decoder_input_ids"] = torch.full((len(samples), 1), self._start_token())
            return arguments

        rate = getattr(self._processor(kind), "sampling_rate", Preprocessing.sampling_rate)
        return Preprocessing(encode, self._channels(), rate, " ".join(remarks))

    def _main_names(self) -> list[str]:
        if self._model.main_input_name not in _KINDS:
            return []
        if hasattr(self._model, "text_model") and hasattr(self._model, "vision_model"):
            return ["input_ids", "pixel_values"]
        return [self._model.main_input_name]

    def _needs_decoder_input(self) -> bool:
        # These heads derive the decoder's input from the encoder's, and need both equally long.
        heads = ("SequenceClassification", "QuestionAnswering")
        return "decoder_input_ids" in self._takes and not type(self._model).__name__.endswith(heads)

    def _start_token(self) -> int:
        holders = (self._config, getattr(self._config, "decoder", None))
        for name in ("decoder_start_token_id", "bos_token_id", "pad_token_id"):
            for holder in (getattr(self._model, "generation_config", None), *holders):
                if isinstance(token := getattr(holder, name, None), int):
                    return token
        return 0

    def _channels(self) -> int:
        return int(getattr(self._vision, "num_channels", 3))

    def _frames(self) -> int | None:
        """Of a video model's clip."""
        return getattr(self._vision, "num_frames", None)

    def _max_tokens(self) -> int | None:
        text = getattr(self._config, "text_config", self._config)
        positions = getattr(text, "max_position_embeddings", None)
        # RoBERTa and its kin keep two positions for themselves.
        return positions - 2 if positions and positions > 2 else None

    def _default_for(self, name: str) -> list[str]:
        """The shapes that the processor gives. A folder may hold a model without one."""
        kind = _KINDS[name]
        if kind != "text" and not self._frames():
            with suppress(TorchmedicError):
                arguments = self._encode(kind, [self._made_up_sample(kind)])
                if name in arguments:
                    return [_as_input(key, tensor) for key, tensor in arguments.items()]
        return [f"{name}={self._shape_in_config(name)}"]

    def _shape_in_config(self, name: str) -> str:
        config = getattr(self._config, "encoder", self._config)
        if name == "input_ids":
            return f"1x{min(_DEFAULT_TOKENS, self._max_tokens() or _DEFAULT_TOKENS)}:int64"
        if name == "pixel_values":
            side = getattr(self._vision, "image_size", None) or 224
            height, width = (side, side) if isinstance(side, int) else side
            clip = f"{self._frames()}x" if self._frames() else ""
            return f"1x{clip}{self._channels()}x{height}x{width}"
        if name == "input_values":
            if hasattr(config, "time_stride"):  # AST takes a spectrogram under this name.
                return f"1x{config.max_length}x{config.num_mel_bins}"
            return f"1x{Preprocessing.sampling_rate}"
        if hasattr(config, "feature_projection_input_dim"):  # Wav2Vec2-BERT stacks two frames.
            return f"1x{_FRAMES_PER_SECOND // 2}x{config.feature_projection_input_dim}"
        if hasattr(config, "input_feat_per_channel"):  # Speech2Text
            features = config.input_feat_per_channel * config.input_channels
            return f"1x{_FRAMES_PER_SECOND}x{features}"
        frames = 2 * getattr(config, "max_source_positions", 1500)
        return f"1x{getattr(config, 'num_mel_bins', 80)}x{frames}"

    def _processor(self, kind: Kind) -> Any:
        if kind not in self._processors:
            try:
                loader = getattr(self._transformers, _LOADED_BY[kind])
                self._processors[kind] = loader.from_pretrained(self._name, trust_remote_code=False)
            except Exception as error:
                raise TorchmedicError(
                    f"cannot load the {_LOADED_BY[kind]} of hf:{self._name}: {summarise(error)}",
                    "save it beside the model with save_pretrained, or give --data a file of "
                    "tensors",
                ) from error
        return self._processors[kind]

    def _made_up_sample(self, kind: Kind) -> Any:
        if kind == "text":
            return "a photo of a cat"
        noise = np.random.default_rng(0)
        if kind == "audio":
            return noise.uniform(-0.1, 0.1, self._processor(kind).sampling_rate).astype(np.float32)
        from PIL import Image

        image = Image.fromarray(noise.integers(256, size=(480, 640, 3), dtype=np.uint8))
        return image.convert("L" if self._channels() == 1 else "RGB")

    def _encode(
        self, kind: Kind, samples: Sequence[Any], lengths: range | None = None
    ) -> dict[str, Tensor]:
        """Those of the processor's outputs that the model takes."""
        processor, batch = self._processor(kind), list(samples)
        try:
            if kind == "text":
                encoded = self._tokenize(processor, batch, lengths)
            elif kind == "audio":
                encoded = _extract_features(processor, batch)
            else:
                encoded = processor(images=batch, return_tensors="pt")
        except Exception as error:
            raise TorchmedicError(
                f"{type(processor).__name__} fails on the {kind}: {summarise(error)}",
                "preprocess the samples yourself, and give --data a file of tensors",
            ) from error
        main = self._main_names()
        dtype = self._model.dtype
        return {
            name: value.to(dtype) if value.is_floating_point() else value
            for name, value in encoded.items()
            if isinstance(value, Tensor) and (name in self._takes or name in main)
        }

    def _tokenize(self, tokenizer: Any, texts: list[str], lengths: range | None) -> Any:
        """Cut to what the model and `--input` allow, and padded to the next of `lengths`."""
        # Without its files, transformers 5 builds a tokenizer that knows only special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
            raise ValueError("it has no vocabulary, so its files are missing")
        limit = tokenizer.model_max_length
        if limit >= _NO_TOKEN_LIMIT:
            limit = self._max_tokens()
        if lengths:
            limit = min(limit or lengths[-1], lengths[-1])
        options = {"truncation": limit is not None, "max_length": limit}
        longest = max(map(len, tokenizer(texts, **options)["input_ids"]))
        length = next((each for each in lengths or () if each >= longest), longest)
        if tokenizer.pad_token is None:
            # Decoder-only models have no padding token, and continue from the right-hand end.
            tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
        return tokenizer(
            texts, truncation=True, max_length=length, padding="max_length", return_tensors="pt"
        )


def _extract_features(extractor: Any, clips: list[Any]) -> Mapping[str, Any]:
    """Some extractors pad to a fixed length unasked, and must not be told otherwise."""
    padding = inspect.signature(extractor.__call__).parameters.get("padding")
    options = {"padding": True} if padding and padding.default is False else {}
    features: Mapping[str, Any] = extractor(
        clips, sampling_rate=extractor.sampling_rate, return_tensors="pt", **options
    )
    return features


def _as_input(name: str, tensor: Tensor) -> str:
    dtype = "" if tensor.is_floating_point() else f":{dtype_name(tensor.dtype)}"
    return f"{name}={'x'.join(map(str, tensor.shape))}{dtype}"
