"""inputs.py PROGRAM COUNT: writes the files that a program reads, if it reads any."""

import random
import subprocess
import sys
from pathlib import Path

from texts import sentences

WHISPER_RATE = 16_000


def write_clips(count: int) -> None:
    import soundfile
    from scipy.signal import resample_poly

    Path("clips").mkdir()
    for index, sentence in enumerate(sentences(count)):
        path = f"clips/{index:05}.wav"
        subprocess.run(["espeak-ng", "-w", path], input=sentence.encode(), check=True)
        samples, rate = soundfile.read(path)
        soundfile.write(path, resample_poly(samples, WHISPER_RATE, rate), WHISPER_RATE)


def write_photos(count: int) -> None:
    """Crops of the two photos that come with scikit-learn."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    Path("photos").mkdir()
    photos, draw = load_sample_images().images, random.Random(0)
    for index in range(count):
        top, left = draw.randrange(150), draw.randrange(300)
        crop = draw.choice(photos)[top : top + 270, left : left + 340]
        Image.fromarray(crop).save(f"photos/{index:05}.jpg")


WRITERS = {"transcribe": write_clips, "label_photos": write_photos}
if sys.argv[1] in WRITERS:
    WRITERS[sys.argv[1]](int(sys.argv[2]))
