"""The groups of ops that the client, the gateway and the worker treat alike."""

from simd_client.wire.simd_pb2 import RENDER, RESET, STEP, STEP_AND_RESET

STEPPING = (STEP, STEP_AND_RESET)
OBSERVING = (*STEPPING, RESET)
NEED_AN_EPISODE = (*STEPPING, RENDER)
