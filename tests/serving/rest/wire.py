"""HTTP by hand, for requests that no client library would send."""

import http.client
import json
import socket


def dial(daemon):
    return socket.create_connection(("127.0.0.1", daemon.port), timeout=60)


def head(daemon, method, path, **headers):
    headers = {"Host": "localhost", "Authorization": f"Bearer {daemon.token}", **headers}
    lines = [f"{method} {path} HTTP/1.1", *(f"{name.replace('_', '-')}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def answer(sock):
    """The status, and the JSON body if there is one."""
    with http.client.HTTPResponse(sock) as response:
        response.begin()
        return response.status, json.loads(response.read() or "null")


def send(sock, daemon, method, path, body=None):
    content = json.dumps(body).encode() if body else b""
    sock.sendall(head(daemon, method, path, Content_Length=len(content)) + content)


def call(sock, daemon, method, path, body=None):
    send(sock, daemon, method, path, body)
    return answer(sock)


def is_hung_up(sock):
    """Reads what is left, without waiting."""
    sock.setblocking(False)
    try:
        while sock.recv(65536):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True
