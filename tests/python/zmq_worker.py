"""Stands in for a worker's ZMQ side with libzmq, the library that vLLM uses.

Usage: zmq_worker.py PROXY_ADDRESS REGISTRATION_JSON [NOTIFY_PORT]

Registers every second until it is killed, and prints each notify message as JSON.
"""

import json
import sys

import msgpack
import zmq


def main(proxy: str, registration: str, notify_port: str | None = None) -> None:
    context = zmq.Context()
    heartbeat = context.socket(zmq.DEALER)
    heartbeat.connect(f"tcp://{proxy}")
    notify = context.socket(zmq.ROUTER)
    if notify_port:
        notify.bind(f"tcp://127.0.0.1:{notify_port}")
    payload = msgpack.dumps(json.loads(registration))
    while True:
        heartbeat.send(payload)
        if notify.poll(1000):
            _identity, message = notify.recv_multipart()
            print(json.dumps(msgpack.loads(message), sort_keys=True), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
