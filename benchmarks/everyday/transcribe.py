"""transcribe.py CLIPS: Whisper on the clips in clips/."""

import sys
from pathlib import Path

import soundfile
from transformers import WhisperForConditionalGeneration, WhisperProcessor

MODEL = "openai/whisper-tiny"

processor = WhisperProcessor.from_pretrained(MODEL)
model = WhisperForConditionalGeneration.from_pretrained(MODEL)
for path in sorted(Path("clips").iterdir())[: int(sys.argv[1])]:
    samples, rate = soundfile.read(path)
    inputs = processor(samples, sampling_rate=rate, return_tensors="pt")
    tokens = model.generate(**inputs, language="en", max_new_tokens=64)
    print(path.name, processor.decode(tokens[0], skip_special_tokens=True))
