"""The protocol, as a client that has only the .proto sees it."""

import queue
import subprocess

import grpc
import pytest
from misbehaving import HOLD_GIL, SEGFAULT

from simd_client.wire import simd_pb2 as pb
from simd_client.wire.decoding import decode
from simd_client.wire.encoding import encode
from tests.support.daemon import ROOT, venv_python
from tests.support.waiting import wait_until

CONFIG = {"server": {"max_message_size": "1MB"}}


def call(instance, number, op, argument=None):
    layout, data = encode(argument)
    return pb.Call(instance=instance, number=number, op=op, argument=pb.Value(layout=layout, data=data))


def steps(instances, actions):
    table = pb.Table(layout=encode(actions[0])[0], rows=[encode(action)[1] for action in actions])
    return pb.Calls(steps=pb.Steps(instances=instances, op=pb.STEP, actions=table)).SerializeToString()


@pytest.fixture
def open_stream(daemon):
    with grpc.insecure_channel(f"127.0.0.1:{daemon.grpc_port}", [("grpc.enable_http_proxy", 0)]) as channel:

        def open_stream():
            outbox = queue.SimpleQueue()
            drive = channel.stream_stream("/simd.v1.Gateway/Drive", None, pb.Replies.FromString)
            stream = drive(iter(outbox.get, None), metadata=[("authorization", f"Bearer {daemon.token}")], timeout=100)
            stream.add_done_callback(lambda _: outbox.put(None))

            def exchange(*calls, raw=None, wait=True):
                outbox.put(raw or pb.Calls(calls=calls).SerializeToString())
                return wait and next(m.replies or m.table for m in stream if m.ByteSize())

            return exchange

        yield open_stream


def test_a_client_generated_from_the_proto_alone_steps_an_env(daemon, tmp_path):
    python = venv_python("protoc")
    generate = ["-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", "--python_out=.", "--grpc_python_out=.", "simd.proto"]
    subprocess.run([python, *generate], cwd=tmp_path, check=True)
    (instance,) = daemon.admin.spawn("CartPole-v1")
    example = (ROOT / "examples/raw_grpc.py").read_text()
    printed = daemon.python(example, python, PYTHONPATH=str(tmp_path), ENDPOINT=instance["endpoint"], ID=instance["id"])
    taken = daemon.admin.instance(instance["id"])["steps"]
    assert taken > 3 and f"fell after {taken} steps" in printed


def test_one_message_drives_many_instances_and_gets_one_back(daemon, open_stream):
    ids = [instance["id"] for instance in daemon.admin.spawn("probes:Counter-v0", 3, length=1)]
    exchange = open_stream()
    assert len(exchange(*(call(name, 1, pb.RESET) for name in ids))) == 3
    replies = exchange(*(call(name, 2 + index, pb.STEP_AND_RESET, 1) for index, name in enumerate(ids)))
    for index, name in enumerate(ids):
        step, reset = (reply for reply in replies if reply.instance == name)
        assert (step.number, step.more, reset.number, reset.more) == (2 + index, True, 2 + index, False)
        assert decode(step.result.layout, step.result.data)[1:3] == (1.0, True)


def test_steps_get_a_table_until_an_episode_ends(daemon, open_stream):
    ids = [instance["id"] for instance in daemon.admin.spawn("probes:Counter-v0", 2, length=10_000)]
    exchange = open_stream()
    exchange(*(call(name, 1, pb.RESET) for name in ids))
    # A slow step is answered in the long form.
    table = wait_until(lambda: isinstance(answer := exchange(raw=steps(ids, [0, 1])), pb.Table) and answer)
    assert [decode(table.layout, row)[1] for row in table.rows] == [0, 1]
    exchange(call(ids[0], 2, pb.SET, ("length", 1)))
    replies = exchange(raw=steps(ids, [0, 1]))
    ended = {reply.instance: decode(reply.result.layout, reply.result.data)[2] for reply in replies}
    assert ended == {ids[0]: True, ids[1]: False} and [reply.number for reply in replies] == [0, 0]


def test_camera_frames_get_a_table_too(daemon, open_stream):
    ids = [instance["id"] for instance in daemon.admin.spawn("probes:Noise-v0", 2, length=10_000)]
    exchange = open_stream()
    exchange(*(call(name, 1, pb.RESET) for name in ids))
    table = wait_until(lambda: isinstance(answer := exchange(raw=steps(ids, [0, 1])), pb.Table) and answer)
    results = [decode(table.layout, row) for row in table.rows]
    assert [(result[0].shape, result[1]) for result in results] == [((120, 160, 3), 0), ((120, 160, 3), 1)]


def test_odd_steps_are_answered_as_the_calls_that_they_stand_for(daemon, open_stream):
    name, exchange = daemon.admin.spawn("probes:Counter-v0")[0]["id"], open_stream()
    exchange(call(name, 1, pb.RESET))
    twice = exchange(raw=steps([name, name], [0, 0]))
    assert [decode(reply.result.layout, reply.result.data)[0][0] for reply in twice] == [1, 2]
    outcomes = {r.instance: r.WhichOneof("outcome") for r in exchange(raw=steps([name, "nobody", ""], [0, 0, 0]))}
    assert outcomes == {name: "result", "nobody": "loss", "": "error"}


def test_a_malformed_call_gets_an_error_and_harms_no_other(daemon, open_stream):
    name = daemon.admin.spawn("probes:Counter-v0")[0]["id"]
    replies = open_stream()(
        call(name, 0, pb.RESET),
        call(name, 1, 99),
        call("", 2, pb.STEP),
        call("nobody", 3, pb.STEP),
        pb.Call(instance=name, number=4, op=pb.STEP, argument=pb.Value(layout=b"\xff\xff")),
        pb.Call(instance=name, number=5, op=pb.STEP, argument=pb.Value(layout=encode(1)[0], data=b"short")),
        call(name, 6, pb.RESET, [1]),
        call(name, 7, pb.SET, 5),
        call(name, 8, pb.STEP, bytes(1_500_000)),
        call(name, 9, pb.STEP, 0),
    )
    replies = sorted(replies, key=lambda reply: reply.number)
    assert [reply.WhichOneof("outcome") for reply in replies] == [
        "result",
        *["error"] * 2,
        "loss",
        *["error"] * 5,
        "result",
    ]
    assert replies[3].loss.reason == "unknown" and "max_message_size" in replies[8].error.message
    assert decode(replies[9].result.layout, replies[9].result.data)[0][0] == 1


@pytest.mark.parametrize(
    ("raw", "code"),
    [
        (b"\xff\xff\xff", grpc.StatusCode.INVALID_ARGUMENT),
        (steps(["one", "two"], [0]), grpc.StatusCode.INVALID_ARGUMENT),
        (bytes(3_000_000), grpc.StatusCode.RESOURCE_EXHAUSTED),
        (pb.Calls(calls=[pb.Call()] * 20_000).SerializeToString(), grpc.StatusCode.RESOURCE_EXHAUSTED),
    ],
    ids=["garbage", "too few rows", "too large", "too many"],
)
def test_a_malformed_message_ends_only_its_own_stream(daemon, open_stream, raw, code):
    name, good = daemon.admin.spawn("probes:Counter-v0")[0]["id"], open_stream()
    good(call(name, 1, pb.RESET))
    with pytest.raises(grpc.RpcError) as caught:
        open_stream()(raw=raw)
    assert caught.value.code() == code and good(call(name, 2, pb.STEP, 0))[0].HasField("result")


def test_a_loss_answers_until_a_reset_and_the_new_process_has_what_was_set(daemon, open_stream):
    name, exchange = daemon.admin.spawn("misbehaving:Misbehaving-v0")[0]["id"], open_stream()
    exchange(call(name, 1, pb.RESET), call(name, 2, pb.SET, ("gain", 3.0)))
    lost = [*exchange(call(name, 3, pb.STEP, SEGFAULT), call(name, 4, pb.RESET))]
    lost += exchange(call(name, 5, pb.STEP_AND_RESET, 0))
    assert [(r.loss.reason, r.loss.in_call) for r in lost] == [("crashed", True), *[("crashed", False)] * 2]
    _, step = exchange(call(name, 6, pb.RESET), call(name, 7, pb.STEP, 0))
    assert decode(step.result.layout, step.result.data)[1] == 3.0


def test_step_and_reset_steps_an_ended_env_and_survives_recycling(daemon, open_stream):
    name = daemon.admin.spawn("probes:Counter-v0", length=1, recycle_after_episodes=1)[0]["id"]
    exchange = open_stream()
    exchange(call(name, 1, pb.RESET), call(name, 2, pb.STEP, 0))
    step, reset = (decode(r.result.layout, r.result.data) for r in exchange(call(name, 3, pb.STEP_AND_RESET, 0)))
    assert (step[0][0], reset[0][0], reset[1]["simd"]["reason"]) == (2, 0, "recycled")


def test_a_hung_instance_stalls_neither_another_stream_nor_rest(daemon, open_stream):
    hung, well = (instance["id"] for instance in daemon.admin.spawn("misbehaving:Misbehaving-v0", 2))
    open_stream()(call(hung, 1, pb.RESET), call(hung, 2, pb.STEP, HOLD_GIL), wait=False)
    wait_until(lambda: "stuck" in daemon.admin.logs(hung))
    assert open_stream()(call(well, 1, pb.RESET))[0].HasField("result")
    assert daemon.admin.instance(hung)["generation"] == 1
    daemon.signal_worker(hung)  # An orderly stop would wait for it.
