"""The env that is being checked, and how to get more of it."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import simd_client
from simd.worker import rehearsal
from simd_client.core.session import Session
from simd_client.env import RemoteEnv
from simd_client.making.recipe import Recipe
from simd_client.vector import AutoresetMode, RemoteVectorEnv

SEED = 0
FEW_STEPS = 5


@dataclass
class Subject:
    name: str
    keywords: dict[str, Any]
    """As for `make`."""
    actions: list[Any] = field(default_factory=list)
    prefers_frames: bool = True

    @property
    def admin(self) -> simd_client.Admin:
        return simd_client.Admin(self.keywords["address"], self.keywords["token"])

    def make(self) -> RemoteEnv:
        session = self._session(1)
        return RemoteEnv(session, session.lease())

    def make_vec(self, count: int) -> RemoteVectorEnv:
        session = self._session(count)
        return RemoteVectorEnv(session, session.lease(), AutoresetMode.NEXT_STEP)

    def _session(self, count: int) -> Session:
        recipe = Recipe.from_keywords(self.name, {**self.keywords, "on_crash": "replay", "envs_per_process": 1})
        recipe.prefer_rgb_array = self.prefers_frames
        return Session(recipe, count)

    def load(self, data: bytes, **keywords: Any) -> Any:
        with expecting_a_replay():
            return simd_client.load(data, **self.keywords, **keywords)

    def play_a_little(self, env: RemoteEnv, seed: int | None) -> list[tuple[str, rehearsal.Fingerprint]]:
        return rehearsal.play(env, seed, self.actions[:FEW_STEPS])


@contextlib.contextmanager
def expecting_a_replay() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*(has replayed|could not be carried)", simd_client.SimdWarning)
        yield
