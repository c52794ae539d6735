import contextlib
import socket
import threading


class Proxy:
    """Forwards a loopback port. While `forwarding` is off, it keeps its connections open and drops what comes."""

    def __init__(self, port):
        self.listener, self.forwarding, self.sockets = socket.create_server(("127.0.0.1", 0)), True, []
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.bytes_back = 0
        threading.Thread(target=self.accept, args=(port,), daemon=True).start()

    def accept(self, port):
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                try:
                    far = socket.create_connection(("127.0.0.1", port))
                except ConnectionError:
                    near.close()
                    continue
                for sock in (near, far):  # Before `cut` can close them.
                    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.sockets += (near, far)
                for source, sink in ((near, far), (far, near)):
                    threading.Thread(target=self.copy, args=(source, sink, source is far), daemon=True).start()

    def copy(self, source, sink, is_back):
        with contextlib.suppress(OSError):
            while (data := source.recv(65536)) and self.forwarding:
                self.bytes_back += len(data) * is_back
                sink.sendall(data)
        with contextlib.suppress(OSError):
            if self.forwarding:  # Also after a reset, as from a daemon that was killed.
                sink.shutdown(socket.SHUT_WR)

    def cut(self):
        """Ends the connections that there are. New ones are still taken."""
        sockets, self.sockets = self.sockets, []
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def close(self):
        self.sockets.append(self.listener)
        self.cut()
