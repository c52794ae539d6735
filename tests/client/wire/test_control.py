"""Control messages, with no process at either end."""

import socket

import pytest

from simd_client.wire import control


def test_last_messages_arrive_though_their_sender_left_one_unread():
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            control.send(ours, {"op": "verdict"})
            control.send(theirs, {"op": "close_raised"})
            control.send(theirs, {"op": "closed"})
        assert [control.receive(ours)[0]["op"] for _ in range(2)] == ["close_raised", "closed"]
        with pytest.raises(ConnectionResetError, match="gone"):
            control.receive(ours)
