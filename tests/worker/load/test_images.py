"""Images as cameras, scanners and drawing programs save them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from torchmedic.worker.load.media import Unreadable, read_image

RAMP = np.arange(256).reshape(16, 16)
INK = RAMP % 3 == 0


def read(image, name, **options):
    image.save(name, **options)
    return np.asarray(read_image(Path(name), 1)).astype(int)


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *((name, np.uint16, 2**b - 1) for name in ("a.png", "a.tif") for b in (8, 10, 12, 14, 16)),
        *(("a.tif", np.int32, 2**bits - 1) for bits in (8, 12, 16, 24, 31)),
        ("a.tif", ">u2", 4095),
        ("a.tif", np.float32, 1),
    ],
)
def test_a_deep_image_reads_as_its_8_bit_twin(name, dtype, white):
    image = Image.fromarray((RAMP / 255 * white).astype(dtype))
    assert abs(read(image, name) - RAMP).max() <= 1


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ((RAMP - 100).astype(np.int32), "from -100 to 155"),
        ((RAMP * 2).astype(np.float32), "from 0 to 510"),
        (np.full((4, 4), np.nan, np.float32), "from nan"),
    ],
)
def test_an_image_whose_white_is_unknown_is_left_out(values, words):
    with pytest.raises(Unreadable, match=words):
        read(Image.fromarray(values), "a.tif")


def write_16_bit_colour(white):
    """Pillow reads such a PNG, and cannot write one."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    rows = (RAMP / 255 * white).astype(">u2").repeat(3, axis=1)
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    parts = b"IHDR" + struct.pack(">IIBBBBB", 16, 16, 16, 2, 0, 0, 0), b"IDAT" + pixels, b"IEND"
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))
    return Path("a.png")


def test_16_bit_colour_is_read_unless_pillow_would_drop_most_of_it():
    assert abs(np.asarray(read_image(write_16_bit_colour(65535), 1)) - RAMP).max() <= 1
    with pytest.raises(Unreadable, match="low bits"):
        read_image(write_16_bit_colour(4095), 3)


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_can_be_seen(mode, ink):
    pixels = np.stack([np.full_like(RAMP, ink)] * 3 + [INK * 255], -1).astype(np.uint8)
    found = read(Image.fromarray(pixels).convert(mode), "a.png")
    assert (found == np.where(INK, ink, 255 - ink)).all()
