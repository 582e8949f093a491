"""embed.py BATCHES: embeddings as a service makes them, mostly of one sentence."""

import random
import sys

from sentence_transformers import SentenceTransformer
from texts import sentences

BATCH_SIZES = [1, 1, 1, 2, 3, 4, 6, 8, 12, 16, 32]

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
pool, draw = sentences(1000), random.Random(0)
for _ in range(int(sys.argv[1])):
    vectors = model.encode(draw.sample(pool, draw.choice(BATCH_SIZES)))
    print(*(f"{value:.3f}" for value in vectors[0, :4]))
