"""A message that is small for the gateway's limit, and would be vast once parsed."""

import re
from pathlib import Path

import grpc
import pytest

from tests.fuzz.seeds import GARBAGE_IN_A_GROUP
from tests.support.waiting import wait_until

EMPTY_CALL = b"\x0a\x00"

pytestmark = pytest.mark.own_daemon


def peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.mark.parametrize("start", [b"", GARBAGE_IN_A_GROUP], ids=["plain", "behind garbage"])
def test_40_mb_of_empty_calls_are_refused_unparsed_while_another_client_steps(daemon, start):
    channel = grpc.insecure_channel(f"127.0.0.1:{daemon.grpc_port}", [("grpc.enable_http_proxy", 0)])
    with channel, daemon.make("probes:Counter-v0", transport="grpc", length=10**9) as env:
        env.reset()
        before, counts = peak_bytes(daemon.pid), []
        drive = channel.stream_stream("/simd.v1.Gateway/Drive")
        metadata = [("authorization", f"Bearer {daemon.token}")]
        flood = drive(iter([start + EMPTY_CALL * 20_000_000]), metadata=metadata, timeout=30)

        def step_until_refused():
            counts.append(env.step(0)[0][0])
            return flood.done()

        wait_until(step_until_refused)
        assert flood.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "calls are unanswered" in flood.details()
        assert [*counts, env.step(0)[0][0]] == list(range(1, len(counts) + 2))
    assert peak_bytes(daemon.pid) - before < 300 * 10**6  # gRPC makes a few copies. Parsing takes 1.7 GB.
