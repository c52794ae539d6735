"""Loopback servers that stand between a client and a daemon, or in a daemon's place."""

import contextlib
import http.server
import json
import select
import socket
import socketserver
import ssl
import threading

# Another loopback address than the daemon's, so that the daemon's own port numbers lead nowhere on it.
FAR_HOST = "127.0.0.2"


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True

    def __init__(self, address, handler):
        super().__init__(address, handler)
        self.port = self.server_address[1]
        self.address = f"{address[0]}:{self.port}"
        self.heard = bytearray()
        """All that clients have sent."""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Forwarder(_Server):
    """Does what `ssh -L` and a container's mapped port do."""

    def __init__(self, target_port, port=0, host=FAR_HOST, target_host="127.0.0.1", tls=None, strips_tls=False):
        """With `tls`, a server's context, it reads what it passes on."""
        self.target, self.tls, self.strips_tls = (target_host, target_port), tls, strips_tls
        self.flowing, self.is_closed = threading.Event(), False
        self.flowing.set()
        super().__init__((host, port), _Forward)

    def server_close(self):
        self.is_closed = True  # The client keeps its gRPC channels, so a later test could use this one's connection.
        self.flowing.set()
        super().server_close()


class _Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            daemon = stack.enter_context(socket.create_connection(self.server.target))
            intercepts = self.server.tls and self.request.recv(1, socket.MSG_PEEK) == b"\x16"
            if intercepts:
                self.request = self.server.tls.wrap_socket(self.request, server_side=True)
            if intercepts or self.server.strips_tls:
                context = ssl._create_unverified_context()
                context.maximum_version = ssl.TLSVersion.TLSv1_2  # A later one's tickets would wake the select.
                daemon = stack.enter_context(context.wrap_socket(daemon))
            other = {self.request: daemon, daemon: self.request}
            while True:
                source = select.select(list(other), [], [])[0][0]
                self.server.flowing.wait()
                if self.server.is_closed or not (data := source.recv(65536)):
                    return
                if source is self.request:
                    self.server.heard += data
                other[source].sendall(data)


@contextlib.contextmanager
def shifted_tunnel(daemon):
    """Forwards both ports, each moved by the same amount."""
    for _ in range(200):
        with Forwarder(daemon.port) as rest:
            try:
                gateway = Forwarder(daemon.grpc_port, daemon.grpc_port + rest.port - daemon.port)
            except (OSError, OverflowError):
                continue
            with gateway:
                yield rest, gateway
                return
    raise AssertionError("found no two free ports")


class Impostor(_Server):
    """Answers every GET with `answer(path)` as JSON."""

    def __init__(self, answer, port=0):
        self.answer = answer
        super().__init__(("127.0.0.1", port), _Pretend)


class _Pretend(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def parse_request(self):
        parsed = super().parse_request()
        self.server.heard += self.raw_requestline + (bytes(self.headers) if parsed else b"")
        return parsed

    def do_GET(self):
        body = json.dumps(self.server.answer(self.path)).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
