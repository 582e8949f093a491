"""Decodes one image or audio file into what preprocessing expects."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from torchmedic.core.errors import TorchmedicError

# Attention over a whole recording grows with its square, so programs cut it up. Whisper's window.
MAX_AUDIO_SECONDS = 30
# A speech model's first convolutions need a few hundred samples.
_MIN_AUDIO_SECONDS = 0.1


class Unreadable(Exception):
    """A file that is left out, with the reason."""


def read_image(path: Path, channels: int) -> Any:
    """Upright, with 8 bits for each of one or three channels."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # Pillow's own conversion would clip it to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return image.convert("L" if channels == 1 else "RGB")
    except UnidentifiedImageError:
        raise Unreadable("not an image that Pillow reads") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Unreadable(str(error)) from None


def read_audio(path: Path, rate: int) -> np.ndarray[Any, Any]:
    """The start of a recording, as one channel of float32 at `rate` samples a second."""
    from scipy.signal import resample_poly

    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise TorchmedicError(
            f"audio files need soundfile, which does not import: {error}", "pip install soundfile"
        ) from None
    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as file:
            own_rate = file.samplerate
            channels = file.read(MAX_AUDIO_SECONDS * own_rate, dtype="float32", always_2d=True)
    except (OSError, soundfile.SoundFileError):
        raise Unreadable("not audio that soundfile reads") from None
    if len(channels) < _MIN_AUDIO_SECONDS * own_rate:
        raise Unreadable(f"shorter than {_MIN_AUDIO_SECONDS} s")
    common = math.gcd(rate, own_rate)
    resampled = resample_poly(channels.mean(axis=1), rate // common, own_rate // common)
    return np.asarray(resampled, dtype=np.float32)
