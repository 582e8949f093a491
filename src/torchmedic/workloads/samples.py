"""Finds the images, audio files or text that `--data` names, without opening any of them."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import existing_file

# Formats that cannot be decoded here, such as HEIC and AAC, are listed so that they are reported.
_IMAGES = ".avif .bmp .gif .heic .heif .jfif .jpeg .jpg .pbm .pgm .png .ppm .tif .tiff .webp"
_AUDIO = ".aac .aif .aiff .au .caf .flac .m4a .mp3 .oga .ogg .opus .wav .wma"
_TEXT = ".txt .text .md"
_TABLES = ".csv .tsv .jsonl .xls .xlsx .parquet"


@dataclass(frozen=True)
class SampleFiles:
    images: list[Path] = field(default_factory=list)
    audio: list[Path] = field(default_factory=list)
    # One file, with a sample a line.
    text: list[Path] = field(default_factory=list)

    @property
    def all(self) -> list[Path]:
        return self.images + self.audio + self.text


def has_preprocessing(target: str) -> bool:
    return target.startswith(("hf:", "timm:", "torchvision:"))


def find_samples(path: Path) -> SampleFiles | None:
    """None if `path` is anything else, such as a file of tensors."""
    if path.is_dir():
        files = _visible_files(path)
        found = SampleFiles(_with_suffix(files, _IMAGES), _with_suffix(files, _AUDIO))
    else:
        files = [existing_file(path, "--data")]
        found = SampleFiles(*(_with_suffix(files, kind) for kind in (_IMAGES, _AUDIO, _TEXT)))
        if _with_suffix(files, _TABLES):
            raise TorchmedicError(
                f"--data '{path}' is a table, and it is not known which column holds the samples",
                "save that column as a .txt file, one sample a line; a log of shapes goes to "
                "--shapes",
            )
    return found if found.all else None


def _with_suffix(files: list[Path], suffixes: str) -> list[Path]:
    wanted = suffixes.split()
    return [file for file in files if file.suffix.lower() in wanted]


def _visible_files(folder: Path) -> list[Path]:
    """At any depth, without what macOS, Jupyter and archivers add, such as `._photo.jpg`."""
    files = []
    for place, subfolders, names in os.walk(folder):
        subfolders[:] = [name for name in subfolders if not name.startswith((".", "__MACOSX"))]
        files += [Path(place, name) for name in names if not name.startswith(".")]
    return sorted(filter(Path.is_file, files))
