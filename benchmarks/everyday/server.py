"""server.py REQUESTS: a threaded server and its clients. Prints its MiB after each tenth."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import torch
from torch import nn

CLIENTS, PARTS = 4, 10

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv1d(32, 64, 3), nn.ReLU(), nn.Conv1d(64, 64, 3), nn.ReLU(), nn.Conv1d(64, 8, 3)
).eval()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        with torch.no_grad():
            label = model(torch.randn(1, 32, int(self.path[1:]))).mean(2).argmax().item()
        self.send_response(204)
        self.send_header("Label", str(label))
        self.end_headers()

    def log_message(self, *args):
        pass


def send(connection, lengths):
    for length in lengths:
        connection.request("GET", f"/{length}")
        with connection.getresponse() as response:
            assert response.status == 204


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
connections = [HTTPConnection(*server.server_address) for _ in range(CLIENTS)]
draw, each = random.Random(0), max(1, int(sys.argv[1]) // (PARTS * CLIENTS))
with ThreadPoolExecutor(CLIENTS) as clients:
    for _ in range(PARTS):
        lengths = [[draw.randint(100, 3000) for _ in range(each)] for _ in connections]
        list(clients.map(send, connections, lengths))
        print(psutil.Process().memory_info().rss >> 20)
