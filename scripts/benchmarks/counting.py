"""Count the bytes that really cross a connection, TLS and signatures included."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from scripts.benchmarks.harness import HOST


@contextmanager
def counting(port):
    """Yield an address that forwards to a local port, and the sizes of what passes either way."""
    sizes = []

    def pass_on(source, sink):
        with suppress(OSError):
            while data := source.recv(2**16):
                sizes.append(len(data))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def forward(caller, _address, _server):
        with socket.create_connection((HOST, port)) as callee:
            for end in (caller, callee):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pass_on, args=(caller, callee), daemon=True).start()
            pass_on(callee, caller)

    with socketserver.ThreadingTCPServer((HOST, 0), forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"{HOST}:{server.server_address[1]}", sizes
        finally:
            server.shutdown()
