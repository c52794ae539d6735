"""simd's envs for Stable-Baselines3."""

from simd_client.sb3.drop_in import DummyVecEnv, SubprocVecEnv, make_vec_env
from simd_client.sb3.remote import RemoteVecEnv

__all__ = ["DummyVecEnv", "RemoteVecEnv", "SubprocVecEnv", "make_vec_env"]
