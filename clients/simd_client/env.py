"""One remote env that behaves as the local one would."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Literal

import gymnasium
import numpy as np

from simd_client.admin import instance_path
from simd_client.core import attributes
from simd_client.core.call_log import Entry
from simd_client.core.description import Description, spec_for
from simd_client.core.session import Session, delivers, start_session
from simd_client.errors import DaemonUnavailable, NotFound, SpawnFailed
from simd_client.making.recipe import Member, Recipe
from simd_client.wire import ops
from simd_client.wire.columns import Block
from simd_client.wire.decoding import from_base64
from simd_client.wire.encoding import encode

# Kept on the proxy. The session keeps the spaces like the env's, metadata passes its changes on, and a spec only says
# how an env was made. Trainers take an `env` attribute for the sign of a wrapper, so it is not read remotely.
_LOCAL = frozenset({"observation_space", "action_space", "metadata", "spec", "env"})
_OWN_PREFIX = "_simd_"
_DICT = vars(gymnasium.Env)["__dict__"]


def make(env: str | Mapping[str, Any] | Callable[..., Any], **keywords: Any) -> RemoteEnv:
    """Starts an instance of `env` that lasts until this env is closed or this program ends.

    `env` is a Gymnasium id, a name from the daemon's config, the table that the config would hold for it, or a
    callable that returns an env. docs/envs.md lists simd's own keywords; all others go to the env.
    """
    return RemoteEnv(*start_session(Recipe.from_keywords(env, keywords), 1))


def attach(instance_id: str, **keywords: Any) -> RemoteEnv:
    """Uses an instance that an operator spawned. Closing the env leaves the instance running."""
    recipe = Recipe.from_keywords("", keywords)
    unusable = [*recipe.kwargs, *(set(recipe.limits) - {"step_timeout", "reset_timeout"})]
    unusable += ["wrappers"] if recipe.wrappers else []
    if unusable:
        raise TypeError(f"attach() cannot change {', '.join(unusable)}: the instance is already running")
    for address in recipe.addresses:
        host = recipe.host(address)
        try:
            answer = host.request("GET", instance_path(instance_id, "/description"))
            break
        except (NotFound, DaemonUnavailable):
            if address == recipe.addresses[-1]:
                raise
    host.daemon = answer["daemon"]
    kwargs = {**answer["kwargs"], **{name: from_base64(text) for name, text in answer["packed_kwargs"].items()}}
    recipe.env, recipe.addresses, recipe.members = answer["env"], (address,), (Member(answer["env"], kwargs),)
    session = Session(recipe, 1)
    session.instances.borrow(host, answer["id"])
    try:
        attributes.read(session, session.rows, "render_mode")  # Claims it now, so that a rival fails here.
    except AttributeError:  # A restricted env, which is claimed all the same.
        pass
    except Exception as error:
        session.close()
        raise SpawnFailed(f"cannot attach to {instance_id}: {error}") from None
    return RemoteEnv(session, Description.shared_by([answer["description"]], recipe.env))


class RemoteEnv(gymnasium.Env[Any, Any]):
    """A proxy. Attributes that it lacks are read from, written to and called on the env in the worker."""

    _simd_session: Session
    _simd_attributes: frozenset[str] | None
    _simd_generator: np.random.Generator | None = None
    _simd_copied_state: bytes | None = None
    _simd_may_owe_writes = False

    def __init__(self, session: Session, description: Description) -> None:
        vars(self).update(
            _simd_session=session,
            _simd_attributes=None if description.attributes is None else frozenset(description.attributes),
            observation_space=description.observation_space,
            action_space=description.action_space,
            metadata=attributes.bind_metadata(session, description.metadata),
            render_mode=description.render_mode,
            spec=spec_for(session.recipe, description),
        )
        session.watch_spaces(self)

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """What is put in it is written to the env before the next call."""
        own: dict[str, Any] = _DICT.__get__(self)
        own["_simd_may_owe_writes"] = True
        return own

    @property
    def instance_id(self) -> str | None:
        """None in a forked or copied env until its first reset."""
        return self._simd_session.envs[0].instance_id

    @property
    def simd_transport(self) -> str | None:
        """Either "local" or "grpc"; None before first use."""
        return self._simd_session.instances.transport_name

    @delivers
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        return self._simd_run(self._simd_ready().resets((0,), (seed,), (options,)))  # type: ignore[no-any-return]

    @delivers
    def step(self, action: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        permission = self._simd_ready().envs.permission
        return self._simd_run([Block.of(ops.STEP, 0, action, False, permission)])  # type: ignore[no-any-return]

    def _simd_run(self, blocks: list[Block]) -> Any:
        session = self._simd_session
        call = session.run(blocks)
        call.raise_first_error()
        session.notices.warn_of_placeholders(call.results[0].layout)
        return call.results[0].values(session.envs.permission)[0]

    def render(self) -> Any:
        session = self._simd_ready()
        return attributes.call(session, session.rows, "render", (), {})[0]

    def close(self) -> None:
        self._simd_session.close()

    def __exit__(self, *_: object) -> Literal[False]:
        self.close()
        return False

    # Wrappers such as Atari's no-op reset draw from the env's own generator. They get a copy,
    # and what they drew is written back before the next call.

    @property
    def _np_random(self) -> np.random.Generator | None:  # type: ignore[override]
        if self._simd_copied_state is None:
            generator = self._simd_read("_np_random")
            vars(self)["_simd_generator"] = generator
            if isinstance(generator, np.random.Generator):
                vars(self).update(_simd_copied_state=encode(generator, lenient=True)[1], _simd_may_owe_writes=True)
        return self._simd_generator

    @property  # type: ignore[misc]
    def np_random(self) -> np.random.Generator:
        if self._np_random is None:
            self._simd_read("np_random")  # Has the env make one.
        return self._np_random  # type: ignore[return-value]

    @property
    def _np_random_seed(self) -> Any:  # type: ignore[override]
        return self._simd_read("_np_random_seed")

    @property
    def np_random_seed(self) -> Any:
        return self._simd_read("np_random_seed")

    def _simd_ready(self) -> Session:
        if self._simd_may_owe_writes:
            own = vars(self)
            for name, value in list(own.items()):
                if not (name.startswith(_OWN_PREFIX) or name == "render_mode" or self._simd_stays_here(name, value)):
                    attributes.write(self._simd_session, (0,), name, [own.pop(name)])
            self._simd_write_generator_back()
            own["_simd_may_owe_writes"] = False
        return self._simd_session

    def _simd_stays_here(self, name: str, value: Any) -> bool:
        overrides_method = callable(value) and callable(getattr(type(self), name, None))
        return name in _LOCAL or attributes.is_dunder(name) or overrides_method

    def _simd_write_generator_back(self) -> None:
        session, copied = self._simd_session, self._simd_copied_state
        if copied is not None:
            try:
                if session.envs[0].worker and encode(self._simd_generator, lenient=True)[1] != copied:
                    # In place, since the env may have handed its generator to parts of itself.
                    state = self._simd_generator.bit_generator.state  # type: ignore[union-attr]
                    attributes.write(session, session.rows, "_np_random.bit_generator.state", [state])
            except Exception:  # After Ctrl-C, by contrast, the write is still owed.
                vars(self)["_simd_copied_state"] = None
                raise
            vars(self)["_simd_copied_state"] = None

    def _simd_read(self, path: str) -> Any:
        session = self._simd_ready()
        return attributes.read(session, session.rows, path)[0]

    def __getattr__(self, name: str) -> Any:
        if attributes.is_dunder(name) or name.startswith(_OWN_PREFIX) or name in _LOCAL:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        session, known = self._simd_session, self._simd_attributes
        # Wrappers probe for attributes as they are built, often just before a fork: do not connect for that.
        unused = not (session.uses and session.envs[0].worker) and not session.envs[0].journal.entries
        if session.closed or (unused and known is not None and name.partition(".")[0] not in known):
            state = "is closed, and so has" if session.closed else "has"
            raise AttributeError(f"{session.recipe.env} {state} no attribute {name!r}")
        return self._simd_read(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "metadata" and not self._simd_session.closed:
            attributes.write(self._simd_ready(), (0,), "unwrapped.metadata", [value])
            value = attributes.bind_metadata(self._simd_session, value)
        if self._simd_stays_here(name, value):
            object.__setattr__(self, name, value)
            return
        session = self._simd_ready()
        attributes.write(session, session.rows, name, [value])
        if name == "render_mode":
            vars(self)[name] = value

    def _simd_saved_view(self) -> dict[str, Any]:
        self._simd_ready().note_spaces(closely=True)
        return {"kind": "env"}

    @classmethod
    def _simd_from_view(cls, session: Session, description: Description, view: dict[str, Any]) -> RemoteEnv:
        return cls(session, description)

    def __getstate__(self) -> dict[str, Any]:
        """The recipe, never the connection: a copy gets an instance of its own when it is first used."""
        state = {name: value for name, value in vars(self).items() if not name.startswith(_OWN_PREFIX)}
        session = self._simd_session
        with session.lock:
            session.note_spaces(closely=True)
        entries = list(map(tuple, session.envs[0].journal.lasting()))
        return {**state, "_simd": (session.recipe, entries, self._simd_attributes)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        recipe, entries, known = vars(self).pop("_simd")
        if isinstance(entries, dict):  # As release 0.1 pickled the writes.
            entries = [(ops.SET, *write) for write in entries.values()]
        session = Session(recipe, 1, [[Entry(*entry) for entry in entries]])
        vars(self).update(_simd_session=session, _simd_attributes=known)
        vars(self)["metadata"] = attributes.bind_metadata(session, self.metadata)
        session.watch_spaces(self).forget_generators()
