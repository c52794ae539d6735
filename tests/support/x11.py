"""A real connection to an X display, for the stand-in simulators. It needs only the standard library."""

import contextlib
import os
import re
import socket
import struct

_SCHEME = b"MIT-MAGIC-COOKIE-1"
_GET_INPUT_FOCUS = struct.pack("<BxH", 43, 1)


def _cookie(path, number):
    try:
        with open(path, "rb") as file:
            data = file.read()
    except OSError:
        return b""
    while data:
        data, fields = data[2:], []
        for _ in range(4):
            size = int.from_bytes(data[:2], "big")
            fields.append(data[2 : 2 + size])
            data = data[2 + size :]
        if fields[1] in (b"", number.encode()) and fields[2] == _SCHEME:
            return fields[3]
    return b""


def _greet(connection, cookie):
    scheme = _SCHEME if cookie else b""
    padded = b"".join(field + bytes(-len(field) % 4) for field in (scheme, cookie))
    connection.sendall(struct.pack("<cxHHHHxx", b"l", 11, 0, len(scheme), len(cookie)) + padded)
    accepted, words = struct.unpack("<B5xH", connection.recv(8, socket.MSG_WAITALL))
    connection.recv(4 * words, socket.MSG_WAITALL)
    return accepted == 1


def connect_or_none(environ=os.environ):
    """The socket, if the server that DISPLAY names accepts the cookie in XAUTHORITY."""
    match = re.fullmatch(r"(?:unix)?:(\d+)(?:\.\d+)?", environ.get("DISPLAY", ""))
    if not match:
        return None
    cookie = _cookie(environ.get("XAUTHORITY") or os.path.expanduser("~/.Xauthority"), match[1])
    for address in (f"\0/tmp/.X11-unix/X{match[1]}", f"/tmp/.X11-unix/X{match[1]}"):
        connection = socket.socket(socket.AF_UNIX)
        with contextlib.suppress(OSError, struct.error):
            connection.connect(address)
            if _greet(connection, cookie):
                return connection
        connection.close()
    return None


def answers(connection):
    """Makes one round trip to the server."""
    try:
        connection.sendall(_GET_INPUT_FOCUS)
        return len(connection.recv(32, socket.MSG_WAITALL)) == 32
    except OSError:
        return False
