"""Plays CartPole with nothing but code generated from proto/simd.proto, as a client in any language would.

python -m grpc_tools.protoc -Iproto --python_out=. --grpc_python_out=. simd.proto
simd spawn CartPole-v1 --json       # gives the id and the endpoint
ENDPOINT=127.0.0.1:7464 ID=... SIMD_TOKEN=$(simd token) PYTHONPATH=. python examples/raw_grpc.py
"""

import itertools
import os
import queue
import struct

import grpc
import simd_pb2 as pb
import simd_pb2_grpc

outbox = queue.SimpleQueue()
numbers = itertools.count(1)
channel = grpc.insecure_channel(os.environ["ENDPOINT"], [("grpc.enable_http_proxy", 0)])
metadata = [("authorization", "Bearer " + os.environ["SIMD_TOKEN"])]
stream = simd_pb2_grpc.GatewayStub(channel).Drive(iter(outbox.get, None), metadata=metadata)


def call(op, argument=None):
    outbox.put(pb.Calls(calls=[pb.Call(instance=os.environ["ID"], number=next(numbers), op=op, argument=argument)]))
    (reply,) = next(message.replies for message in stream if message.replies)  # Empty ones are keep-alives.
    if not reply.HasField("result"):
        raise SystemExit(reply.error.message or reply.loss.message)
    return reply.result


call(pb.RESET)
push_right = pb.Value(layout=pb.Layout(kind=pb.Layout.INT).SerializeToString(), data=struct.pack("<q", 1))
for step in itertools.count(1):
    result = call(pb.STEP, push_right)
    # The layout says how to read the data: four float32, a float64, two bools and an empty dict.
    observation = pb.Layout.FromString(result.layout).items[0]
    assert (observation.dtype, observation.shape) == ("<f4", [4])
    _, _, angle, _, reward, terminated, truncated = struct.unpack("<4fd??", result.data)
    if terminated or truncated:
        print(f"The pole fell after {step} steps, at {angle:.2f} rad.")
        break
outbox.put(None)
