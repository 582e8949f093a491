"""Labels sentences with a transformers pipeline: classify.py [COUNT] [MODEL].

The sentences come from the reference manual that ships with Python. The model is downloaded on
first use.

    torchmedic run -- python examples/classify.py
"""

import re
import sys
import time
from pydoc_data.topics import topics

from transformers import pipeline

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def read_sentences(count):
    text = " ".join(" ".join(topics.values()).split())
    return re.findall(r"(?<=\. )[A-Z][a-z ,]{30,200}\.", text)[:count]


def main():
    count = int(sys.argv[1]) if sys.argv[1:] else 400
    classify = pipeline("text-classification", sys.argv[2] if sys.argv[2:] else MODEL, device="cpu")
    sentences, start = read_sentences(count), time.perf_counter()
    for sentence, answer in zip(sentences, classify(sentences, batch_size=8), strict=True):
        print(f"{answer['label']:10}{sentence}")
    print(f"{len(sentences)} sentences in {time.perf_counter() - start:.1f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
