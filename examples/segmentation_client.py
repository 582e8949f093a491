"""Sends made-up images to segmentation_server.py on this machine, from several threads."""

import argparse
import io
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import numpy as np


def segment(port, size, seed):
    image = np.random.default_rng(seed).integers(256, size=(size, size, 3), dtype=np.uint8)
    body = io.BytesIO()
    np.save(body, image)
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/", body.getvalue())
        return np.load(io.BytesIO(connection.getresponse().read()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--size", type=int, default=256, help="the side of an image")
    parser.add_argument("--requests", type=int, default=96)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--save", help="write the labels to this .npy file")
    options = parser.parse_args()

    start = time.perf_counter()
    with ThreadPoolExecutor(options.clients) as clients:
        seeds = range(options.requests)
        labels = list(clients.map(lambda seed: segment(options.port, options.size, seed), seeds))
    print(f"{options.requests / (time.perf_counter() - start):.1f} requests a second")
    if options.save:
        np.save(options.save, labels)
