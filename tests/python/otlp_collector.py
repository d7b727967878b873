"""Receives OTLP over gRPC and HTTP with the official definitions, and prints each span as JSON.

Usage: otlp_collector.py GRPC_PORT HTTP_PORT
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

SERVICE = "opentelemetry.proto.collector.trace.v1.TraceService"


def show(message: bytes, _context: object = None) -> bytes:
    for resource in ExportTraceServiceRequest.FromString(message).resource_spans:
        for span in resource.scope_spans[0].spans:
            fields = {
                "service": resource.resource.attributes[0].value.string_value,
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
    return b""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        is_otlp = self.headers["content-type"] == "application/x-protobuf"
        if is_otlp and self.path == "/v1/traces":
            show(self.rfile.read(int(self.headers["content-length"])))
            self.send_response_only(200)
        else:
            self.send_response_only(404)
        self.end_headers()


def main() -> None:
    grpc_port, http_port = sys.argv[1:]
    methods = {"Export": grpc.unary_unary_rpc_method_handler(show)}
    handlers = [grpc.method_handlers_generic_handler(SERVICE, methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    server.start()
    http = HTTPServer(("127.0.0.1", int(http_port)), Handler)
    print("listening", flush=True)
    http.serve_forever()


main()
