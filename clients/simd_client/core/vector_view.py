"""What a Gymnasium vector env over a session is, whether the session's rows are envs or whole batches."""

from __future__ import annotations

from typing import Any, Sequence, TypeVar

from gymnasium.vector.utils import batch_space

from simd_client.core.description import Description
from simd_client.core.first_ready import FirstReady
from simd_client.core.old_gymnasium import HAS_MODES, AutoresetMode, VectorEnv
from simd_client.core.session import Session

_View = TypeVar("_View", bound="VectorView")


class VectorView(VectorEnv):
    def _begin_view(self, session: Session, description: Description, count: int, mode: AutoresetMode) -> None:
        self._simd_session, self._description, self._first_ready = session, description, FirstReady(session)
        self.num_envs, self.autoreset_mode, self.render_mode = count, mode, description.render_mode
        self.metadata = {**description.metadata, **({"autoreset_mode": mode} if HAS_MODES else {})}
        self.single_action_space = description.action_space
        self.action_space = batch_space(self.single_action_space, count)

    @property
    def simd_transport(self) -> str | None:
        """Either "local" or "grpc"; None before first use."""
        return self._simd_session.instances.transport_name

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        raise NotImplementedError

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def _one_for_each_env(self, values: Any) -> Sequence[Any]:
        if not isinstance(values, (list, tuple)):
            return [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"{len(values)} values were given for {self.num_envs} envs")
        return values

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.get_attr("np_random_seed")

    def close_extras(self, **kwargs: Any) -> None:
        self._simd_session.close()

    def __enter__(self: _View) -> _View:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
