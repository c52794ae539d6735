import socket

import pytest


class ServiceManager:
    """The receiving end of NOTIFY_SOCKET."""

    def __init__(self, address):
        self.environ = {"NOTIFY_SOCKET": address}
        self.socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.socket.bind(address.replace("@", "\0", 1) if address.startswith("@") else address)

    def receive(self):
        self.socket.settimeout(30)
        return dict(line.split("=", 1) for line in self.socket.recv(4096).decode().splitlines())

    def expect(self, name, containing=""):
        for _ in range(300):
            message = self.receive()
            if name in message and containing in message[name]:
                return message
        raise AssertionError(f"no {name} with {containing!r}; the last message was {message}")

    def drain(self):
        self.socket.setblocking(False)
        messages = []
        while True:
            try:
                messages.append(self.socket.recv(4096).decode())
            except BlockingIOError:
                return messages


@pytest.fixture
def systemd(request, tmp_path):
    abstract = getattr(request, "param", "path") == "abstract"
    manager = ServiceManager(f"{'@' if abstract else ''}{tmp_path}/notify")
    with manager.socket:
        yield manager
