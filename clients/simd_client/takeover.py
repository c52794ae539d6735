"""Importing this makes each Gymnasium id that simd can start lead to simd, under its own name.

It is for trainers that look up settings by the exact id, as in rl-zoo3's `--gym-packages simd_client.takeover`.
"""

from simd_client.registry import register

register(namespace=None)
