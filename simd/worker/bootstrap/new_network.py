"""Makes a network that has only a loopback, hands the daemon its namespaces, and ends. It is run by path.

An ordinary user gets one inside a user namespace, in which the user's ids stay what they are.
"""

import _socket as socket  # The module around it would double the time.
import ctypes
import fcntl
import os
import struct
import sys

_NEWUSER, _NEWNET = 0x10000000, 0x40000000
_SET_FLAGS, _UP, _MULTICAST = 0x8914, 0x1, 0x1000
_NEW_ROUTE, _REQUEST_ACK_CREATE = 24, 0x405


def _unshare() -> list:  # type: ignore[type-arg]
    libc, ids = ctypes.CDLL(None, use_errno=True), {"uid": os.geteuid(), "gid": os.getegid()}
    if libc.unshare(_NEWNET) == 0:  # Root stays root, which it would not for other users' files.
        return ["net"]
    if libc.unshare(_NEWUSER | _NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for name, text in {"setgroups": "deny", **{f"{kind}_map": f"{own} {own} 1" for kind, own in ids.items()}}.items():
        with open(f"/proc/self/{name}", "w") as file:
            file.write(text)
    return ["user", "net"]


def _bring_loopback_up() -> None:
    """With a route for multicast, by which an instance's own processes may find each other."""
    fcntl.ioctl(
        socket.socket(socket.AF_INET, socket.SOCK_DGRAM), _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP | _MULTICAST)
    )
    main_table, boot, link_scope, unicast, destination, interface, loopback = 254, 3, 253, 1, 1, 4, 1
    route = struct.pack("8BI", socket.AF_INET, 4, 0, 0, main_table, boot, link_scope, unicast, 0)
    route += struct.pack("HH4B", 8, destination, 224, 0, 0, 0) + struct.pack("HHI", 8, interface, loopback)
    kernel = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE)
    kernel.send(struct.pack("IHHII", 16 + len(route), _NEW_ROUTE, _REQUEST_ACK_CREATE, 1, 0) + route)
    (code,) = struct.unpack_from("i", kernel.recv(4096), 16)
    if code:
        raise OSError(-code, os.strerror(-code))


def main() -> None:
    daemon = socket.socket(fileno=int(sys.argv[1]))
    try:
        kinds = _unshare()
        _bring_loopback_up()
    except OSError as error:
        daemon.send(f"{error.strerror}".encode())
        return
    fds = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in kinds]
    daemon.sendmsg([b"made"], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))])


if __name__ == "__main__":
    main()
