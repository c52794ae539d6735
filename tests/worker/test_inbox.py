"""A request that is not parsed again must mean what it would have meant."""

import socket
import types

import numpy as np
import pytest

from simd.worker.inbox import Inbox
from simd_client.wire import link, ops
from simd_client.wire.columns import action_blocks
from tests.support.equality import assert_same
from tests.support.requests import pack_request

BATCHES = [
    np.arange(6, dtype="f4").reshape(2, 3),
    np.arange(6, dtype="i4").reshape(2, 3),
    np.arange(6, dtype="f4").reshape(2, 3, 1),
    np.array([1, 2]),
    [np.array(1), np.array(2)],
    [np.arange(3, dtype=">f8")] * 2,
    [1, 2],
    np.zeros((2, 0)),
]


@pytest.fixture
def deliver():
    """Gives the request's number and flags, and each row with its action."""
    client, own = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    inbox, end = Inbox(), link.Link(own.detach(), types.SimpleNamespace(board=None))

    def deliver(number, flags, rows, actions):
        client.send(pack_request(number, flags, 0.0, action_blocks(ops.STEP, rows, actions)))
        request = inbox.receive(end)
        if request.steps:
            return request.number, request.flags, [(row, request.fresh(view)) for row, view in request.steps]
        return request.number, request.flags, [pair for b in request.blocks for pair in zip(b.rows, b.values())]

    with client, end.socket:
        yield deliver


def test_each_request_gives_its_own_actions_whatever_came_before(deliver):
    sent, received = [], []
    for batch in BATCHES:
        doubled = [np.asarray(a * 2, a.dtype) if type(a) is np.ndarray else a * 2 for a in batch]
        for flags, rows, actions in (0, (0, 1), batch), (0, (0, 1), doubled), (2, (0, 1), batch), (2, (1, 0), batch):
            sent.append((len(sent) + 1, flags, list(zip(rows, actions))))
            received.append(deliver(len(sent), flags, rows, actions))
    assert_same(received, sent)
