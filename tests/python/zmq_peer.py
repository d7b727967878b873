"""Stands in for another daemon with libzmq, following the format in docs/reference/formats.md.

Usage: zmq_peer.py OWN_ADDRESS PROXY_ADDRESS

Prints each hint that it receives. It claims a load once, on the first slot that it hears of, and
otherwise sends empty batches until it is killed.
"""

import struct
import sys

import zmq

MAGIC = b"pdproxy-hints\x01"
LOAD = 1


def main(own: str, proxy: str) -> None:
    context = zmq.Context()
    greeting = MAGIC + struct.pack(">Q", 9)
    inbound, outbound = context.socket(zmq.DEALER), context.socket(zmq.DEALER)
    inbound.bind(f"tcp://{own}")
    assert inbound.recv().startswith(MAGIC)
    inbound.send(greeting)
    outbound.connect(f"tcp://{proxy}")
    outbound.send(greeting)
    assert outbound.recv().startswith(MAGIC)
    print("greeted", flush=True)
    has_claimed = False
    while True:
        batch = inbound.recv()
        outbound.send(b"")
        while batch:
            kind, length = struct.unpack_from(">BH", batch)
            fields, batch = batch[3 : 3 + length], batch[3 + length :]
            print(f"kind {kind}: {fields!r}", flush=True)
            if kind == LOAD and not has_claimed:
                outbound.send(struct.pack(">BH8sIHI", LOAD, 18, fields[:8], 12345, 1, 0))
                has_claimed = True


if __name__ == "__main__":
    main(*sys.argv[1:])
