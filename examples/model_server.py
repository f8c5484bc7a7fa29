"""Serves embeddings over HTTP, and loses no request to a killed worker or to an update.

Three web processes share a port on loopback, and are clients of the group. Two replicas of the
model answer their calls in batches. Meanwhile this program keeps sending requests.

    python examples/model_server.py
"""

import json
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
import time
import zlib
from collections import Counter
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import rpcfast as rpc


class Model:
    def __init__(self, version: int) -> None:
        time.sleep(0.2)  # loading the weights
        self.version = version

    @rpc.functions.batched(max_size=32, max_wait=0.002)
    def embed(self, texts: list[str]) -> list[dict[str, Any]]:
        time.sleep(0.005)  # as on an accelerator, a pass costs the same for one item or for many
        about = {"version": self.version, "pid": os.getpid()}
        return [about | {"vector": list(zlib.crc32(text.encode()).to_bytes(4))} for text in texts]


def front_end(url: str, secret: str, listener: socket.socket) -> None:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            try:
                status, answer = 200, model.rpc_sync(timeout=20).embed(self.path)
            except rpc.Overloaded as error:
                status, answer = 503, {"error": str(error)}
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    with rpc.connect(url, secret=secret):
        model = rpc.lookup("model")
        server = ThreadingHTTPServer(listener.getsockname(), Handler, bind_and_activate=False)
        server.socket = listener
        server.serve_forever()


def send_requests(port: int, answers: list[Any], stop: threading.Event) -> None:
    """Adds (version, pid) for each request, or None if it failed."""
    while not stop.is_set():
        connection = HTTPConnection("127.0.0.1", port, timeout=30)
        try:
            connection.request("GET", f"/text-{len(answers)}")
            answer = json.load(connection.getresponse())
            answers.append((answer["version"], answer["pid"]))
        except (OSError, KeyError, ValueError):
            answers.append(None)
        connection.close()


def main(folder: str, listener: socket.socket) -> int:
    url, secret = f"file://{folder}/group", os.urandom(16).hex()
    answers: list[Any] = []
    stop, spawn = threading.Event(), multiprocessing.get_context("spawn")
    web = [
        spawn.Process(target=front_end, args=(url, secret, listener), daemon=True) for _ in "abc"
    ]
    load = listener.getsockname()[1], answers, stop
    users = [threading.Thread(target=send_requests, args=load, daemon=True) for _ in range(8)]

    def wait_for_instances(count: int) -> None:
        while len(set(answers) - {None}) < count and None not in answers:
            time.sleep(0.1)

    cluster = rpc.LocalCluster(3, rpc.Options(init_method=url, secret=secret))
    with cluster:
        model = rpc.start_service(
            "model", Model, (1,), replicas=2, restarts=1, retries=1, max_queued=64
        )
        for each in *web, *users:
            each.start()
        wait_for_instances(2)
        os.kill(cluster.pid(model.owner()), signal.SIGKILL)
        wait_for_instances(3)
        model.update(Model, (2,))
        wait_for_instances(5)
        stop.set()
        for user in users:
            user.join()
        for process in web:
            process.terminate()
    for (version, pid), count in Counter(filter(None, answers)).items():
        print(f"version {version} in process {pid} answered {count} requests")
    print(f"{answers.count(None)} of {len(answers)} requests failed")
    return answers.count(None)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as port:
        raise SystemExit(bool(main(folder, port)))
