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
# Cameras and scanners store these depths in 16 or 32 bits, and most files do not say which.
_USUAL_DEPTHS = (8, 10, 12, 14, 16, 24, 31)
# Of 16-bit colour Pillow keeps the high byte, in which 12-bit data stays under this.
_TOP_OF_12_BITS = 16
_TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 262, 0


class Unreadable(Exception):
    """A file that is left out, with the reason."""


def read_image(path: Path, channels: int) -> Any:
    """Upright and opaque, with 8 bits for each of one or three channels."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        with Image.open(path) as opened:
            is_deep = ";16" in str(getattr(opened, "tile", ""))
            is_negative = getattr(opened, "tag_v2", {}).get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip it.
            gray = _as_8_bits(np.asarray(image))
            image = Image.fromarray(255 - gray if is_negative else gray)
        elif is_deep and 0 < np.asarray(image.convert("RGB")).max() < _TOP_OF_12_BITS:
            raise Unreadable("16-bit colour that uses only its low bits, which Pillow drops")
        return _opaque(image.convert("RGBA")).convert("L" if channels == 1 else "RGB")
    except UnidentifiedImageError:
        raise Unreadable("not an image that Pillow reads") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise Unreadable(str(error)) from None


def _as_8_bits(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """White is 1 for floats, and for integers the top of the least depth that holds them."""
    low, high = values.min(), values.max()
    whites = [1] if values.dtype.kind == "f" else [2**bits - 1 for bits in _USUAL_DEPTHS]
    white = next((each for each in whites if low >= 0 and high <= each), None)
    if white is None:
        raise Unreadable(f"its values run from {low:g} to {high:g}, so white is not known")
    return np.asarray(np.rint(values / white * 255), dtype=np.uint8)


def _opaque(image: Any) -> Any:
    """On white, as on a page; or on black, if nothing would be seen on white."""
    from PIL import Image

    on_white = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if np.asarray(on_white).min() < 255:
        return on_white
    return Image.alpha_composite(Image.new("RGBA", image.size, "black"), image)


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
