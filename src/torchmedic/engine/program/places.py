"""From a sampled stack to the user's line, the library call on it, and what kind of work it is."""

import re
from collections.abc import Sequence
from typing import Any

from torchmedic.engine.program import source
from torchmedic.records.program import Activity, Place
from torchmedic.records.recording import LIBRARIES, Births, Frame, Recording

# Each is looked for in a text that has a line `FILE FUNCTION` or `user FUNCTION` for each frame,
# and a last line `call NAME` for the function that the user's line calls.
_DECODERS = r"/(PIL|torchvision/(io|transforms)|torchaudio|librosa|imageio)/|soundfile|call cv2\."
_FRAMES = r"/pandas/core/|/datasets/arrow_dataset"
_WRITING = r"Image\.save|\.to_(csv|json|parquet|excel|sql)|imwrite| write\b"
_PATTERNS: dict[Activity, str] = {
    "loading": rf"/torch/utils/data/|^user .*\.__getitem__$|{_DECODERS}|{_FRAMES}",
    "in a worker": r"/torch/utils/data/_utils/worker",
    "starting workers": r"_MultiProcessingDataLoaderIter\.(__init__|_shutdown_workers)",
    "waiting for workers": r"_MultiProcessingDataLoaderIter\._next_data",
    "collating": r"collate",
    "decoding": _DECODERS,
    "indexing a frame": _FRAMES,
    "building": r"from_pretrained|load_state_dict|/torch/nn/init\.py|/safetensors/|^\S+ pipeline$"
    r"|/torch/(jit/_)?serialization\.py load|/copy\.py deepcopy",
    "drawing": r"/torch/nn/init\.py|call .*\b(randn?|(normal|uniform)_?)$",
    "unpickling": r"/torch/serialization\.py load",
    "asking the hub": r"/huggingface_hub/.* (get_hf_file_metadata|HfApi\.)",
    "debugging": r"/torch/profiler/|/torch/autograd/profiler(_util)?\.py (?!record_function)",
    "compiling": r"/torch/(jit/_(trace|script|freeze)\.py|export/__init__\.py export)",
}


def user_line(frames: Sequence[Frame]) -> str:
    return next((source.shown(frame.file, frame.line) for frame in frames if frame.is_users), "")


class Places:
    def __init__(self, recording: Recording) -> None:
        self._stacks = stacks = recording.stacks
        calling = {call.stack for model in recording.models for call in model.calls}
        self._callers = {_function(frame) for name in calling for frame in stacks[name]}
        making = {name for births in recording.all(Births) for name in births.stacks.values()}
        makers = {_function(frame) for name in making for frame in stacks[name]}
        self._constructors = {f for f in makers - self._callers if f[1].endswith("__init__")}

    def of(self, stack: str, seconds: float, **fields: Any) -> Place:
        frames = self._stacks[stack]
        if not frames:
            return Place(seconds, call=stack, **fields)
        depth = next((depth for depth, frame in enumerate(frames) if frame.is_users), None)
        call, function = LIBRARIES, ""
        if depth is not None:
            # An operator or a `for` has no name in the source, but may have a library's frame.
            call = source.callee(frames[depth]) or (frames[depth - 1].function if depth else "")
            function = frames[depth].function.partition(".<locals>.<")[0]
        origin = user_line([frame for frame in frames if _function(frame) in self._callers])
        fields = {"origin": origin, "activities": self._activities(frames, call)} | fields
        return Place(seconds, user_line(frames), function, call, **fields)

    def _activities(self, frames: Sequence[Frame], call: str) -> frozenset[Activity]:
        # What the program does with a model's call inside it, such as a pipeline's loop, is none.
        own = [frame for frame in frames if _function(frame) not in self._callers]
        text = "".join(f"{'user' if f.is_users else f.file} {f.function}\n" for f in own)
        text += f"call {call}"
        found = {name for name, pattern in _PATTERNS.items() if re.search(pattern, text, re.M)}
        if any(_function(frame) in self._constructors for frame in own):
            found.add("building")
        if re.search(_WRITING, text):
            found.discard("loading")
        if "in a worker" in found:  # It was forked within the loader, and still has those frames.
            found.discard("starting workers")
        return frozenset(found)


def _function(frame: Frame) -> tuple[str, str]:
    return frame.file, frame.function


def label(place: Place) -> str:
    """Such as `Image.open at data.py:12 in load()`."""
    within = f" in {place.function}()" if place.function[:1] not in ("", "<") else ""
    return " at ".join(filter(None, [place.call, place.line + within]))
