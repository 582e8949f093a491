"""classify.py SENTENCES: sentiment, through a pipeline."""

import sys

from texts import sentences
from transformers import pipeline

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

classifier = pipeline("text-classification", MODEL)
for result in classifier(sentences(int(sys.argv[1])), batch_size=4):
    print(result["label"])
