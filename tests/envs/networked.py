"""An env that looks at its network."""

import contextlib
import os
import socket
import struct
import subprocess

import psutil
from probes import Counter

GROUP = "239.255.0.7"


class Reporter(Counter):
    """Keeps its kwargs."""

    def __init__(self, **given):
        super().__init__()
        self.given = given

    def ask(self, port):
        with socket.create_connection(("127.0.0.1", port)) as connection:
            return connection.recv(1000).decode()

    def listen(self, port):
        self.server = socket.create_server(("", port))

    def join(self):
        """Only in a private network, which has no way out."""
        assert self.interfaces() == ["lo"]
        self.member = socket.socket(type=socket.SOCK_DGRAM)
        self.member.bind(("", 7400))
        self.member.setsockopt(
            socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, struct.pack("4s4x", socket.inet_aton(GROUP))
        )

    def announce_own_id(self):
        self.member.sendto(os.environ["SIMD_INSTANCE_ID"].encode(), (GROUP, 7400))

    def hear_all(self):
        heard = [self.member.recv(100).decode()]
        with contextlib.suppress(BlockingIOError):
            heard.append(self.member.recv(100, socket.MSG_DONTWAIT).decode())
        return heard

    def interfaces(self):
        return [name for name, state in psutil.net_if_stats().items() if state.isup]

    def identity(self):
        with open("/proc/self/status") as status:
            return os.getuid(), int(status.read().partition("CapEff:")[2].split()[0], 16)

    def run(self, *command):
        return subprocess.run(command, capture_output=True).returncode

    def debug(self):
        breakpoint()


def stopping_first():
    breakpoint()
    return Reporter()
