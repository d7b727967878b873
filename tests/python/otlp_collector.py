"""Receives OTLP over gRPC and HTTP with the official definitions, and prints each span as JSON."""

import argparse
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("grpc_address", help="HOST:PORT")
parser.add_argument("http_address", help="HOST:PORT")
parser.add_argument("--tls", type=Path, help="a folder with server.pem and server.key")
parser.add_argument("--client-ca", type=Path, help="require a client certificate from this CA")
parser.add_argument("--key", help="require this authorization header, and quote a wrong one")
parser.add_argument("--busy", type=int, default=0, help="refuse this many exports at first")
parser.add_argument("--hang", action="store_true", help="never answer")
options = parser.parse_args()


def receive(message: bytes, protocol: str, key: str | None) -> int:
    """Returns an HTTP status."""
    print(f"export over {protocol}", flush=True)
    if options.hang:
        threading.Event().wait()
    if options.busy > 0:
        options.busy -= 1
        return 503
    if options.key and key != options.key:
        return 401
    for group in ExportTraceServiceRequest.FromString(message).resource_spans:
        resource = {pair.key: pair.value.string_value for pair in group.resource.attributes}
        for span in group.scope_spans[0].spans:
            fields = {
                "protocol": protocol,
                "resource": resource,
                "service": resource["service.name"],
                "name": span.name,
                "trace": span.trace_id.hex(),
                "id": span.span_id.hex(),
                "parent": span.parent_span_id.hex(),
                "times": [span.start_time_unix_nano, span.end_time_unix_nano],
                "error": span.status.message,
            }
            for pair in span.attributes:
                fields[pair.key] = pair.value.string_value or pair.value.int_value
            print(json.dumps(fields), flush=True)
    return 200


def export(message: bytes, context: Any) -> bytes:
    key = dict(context.invocation_metadata()).get("authorization")
    status = receive(message, "grpc", key)
    if status == 503:
        context.abort(grpc.StatusCode.UNAVAILABLE, "busy")
    if status == 401:
        context.abort(grpc.StatusCode.UNAUTHENTICATED, f"wrong key {key}")
    return b""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        message = self.rfile.read(int(self.headers["content-length"]))
        key = self.headers["authorization"]
        is_otlp = self.headers["content-type"] == "application/x-protobuf"
        status = receive(message, "http", key) if is_otlp and self.path == "/v1/traces" else 404
        body = f"wrong key {key}".encode() if status == 401 else b""
        self.send_response_only(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main() -> None:
    methods = {"Export": grpc.unary_unary_rpc_method_handler(export)}
    handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    host, port = options.http_address.split(":")
    http = HTTPServer((host, int(port)), Handler)
    if options.tls:
        key, chain = options.tls / "server.key", options.tls / "server.pem"
        clients = options.client_ca and options.client_ca.read_bytes()
        pairs = [(key.read_bytes(), chain.read_bytes())]
        credentials = grpc.ssl_server_credentials(pairs, clients, bool(clients))
        server.add_secure_port(options.grpc_address, credentials)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(chain, key)
        if clients:
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(options.client_ca)
        http.socket = context.wrap_socket(http.socket, server_side=True)
    else:
        server.add_insecure_port(options.grpc_address)
    server.start()
    print("listening", flush=True)
    http.serve_forever()


main()
