"""A threaded server that labels each pixel of an image. It knows nothing of torchmedic.

    python segmentation_server.py --port 8000
    gunicorn --preload --threads 16 --bind 127.0.0.1:8000 segmentation_server:app

POST an image as a .npy file of height x width x 3 bytes, as segmentation_client.py does. The
weights are random, so the labels mean nothing.
"""

import argparse
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import numpy as np
import torch
from torch import nn


def block(inputs, outputs, stride=1):
    conv = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
    nn.init.kaiming_normal_(conv.weight)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width=16, classes=5):
        super().__init__()
        self.fine = block(3, width)
        self.coarse = nn.Sequential(block(width, 2 * width, 2), block(2 * width, width))
        self.merge = block(2 * width, width)
        self.head = nn.Conv2d(width, classes, 1)

    def forward(self, images):
        fine = self.fine(images)
        coarse = nn.functional.interpolate(self.coarse(fine), size=fine.shape[2:])
        return self.head(self.merge(torch.cat([fine, coarse], dim=1)))


torch.manual_seed(0)
model = UNet().eval()
# Any thread may take a request, but only one at a time runs the model.
model_lock = threading.Lock()


def app(environ, start_response):
    body = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
    pixels = torch.from_numpy(np.load(io.BytesIO(body)))
    image = pixels.permute(2, 0, 1).contiguous().unsqueeze(0) / 255
    with model_lock, torch.inference_mode():
        scores = model(image)
    answer = io.BytesIO()
    np.save(answer, scores[0].numpy().argmax(axis=0).astype(np.uint8))
    start_response("200 OK", [("Content-Type", "application/octet-stream")])
    return [answer.getvalue()]


class PoolServer(WSGIServer):
    request_queue_size = 128
    pool = ThreadPoolExecutor(16)

    def process_request(self, request, address):
        self.pool.submit(super().process_request, request, address)


class QuietHandler(WSGIRequestHandler):
    def log_message(self, *args):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    with make_server("127.0.0.1", port, app, PoolServer, QuietHandler) as server:
        print(f"listening on port {server.server_port}", flush=True)
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            server.pool.shutdown()
