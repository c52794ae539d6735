"""Takes in a changed config file. Instances keep the settings that they were spawned with."""

import logging
from collections.abc import Callable

from simd.config.models import Config, Resources, Server
from simd.errors import SetupError
from simd.supervision.manager import Manager

logger = logging.getLogger(__name__)

# The first sizes a semaphore that is in use, and raising the second would shed running instances.
_FIXED_RESOURCES = ("max_starting", "min_free")


def reload_config(manager: Manager, read_config: Callable[[], Config]) -> bool:
    """Says whether the file was good. If not, nothing changes."""
    try:
        new = read_config()
    except SetupError as error:
        logger.error("the reload failed, and the old config stays: %s", error)
        return False
    old = manager.config
    resources = new.resources.model_copy(update={key: getattr(old.resources, key) for key in _FIXED_RESOURCES})
    manager.config = new.model_copy(update={"server": old.server, "resources": resources})
    manager.ledger.configure(resources)
    logger.info("reloaded the config: %s", "; ".join(_changes(old, manager.config)) or "nothing to apply")
    waiting = [
        *_differing("server", old.server, new.server),
        *_differing("resources", resources, new.resources),
    ]
    if waiting:
        logger.warning("these changes need a restart: %s", ", ".join(waiting))
    return True


def _changes(old: Config, new: Config) -> list[str]:
    changed = [
        *(["restrict"] if old.restrict != new.restrict else []),
        *_differing("resources", old.resources, new.resources),
        *(["defaults"] if old.defaults != new.defaults else []),
        *(f"envs.{name}" for name, env in new.envs.items() if old.envs.get(name, env) != env),
    ]
    added = [f"envs.{name}" for name in new.envs if name not in old.envs]
    removed = [f"envs.{name}" for name in old.envs if name not in new.envs]
    groups = {"added": added, "changed": changed, "removed": removed}
    return [f"{verb} {', '.join(keys)}" for verb, keys in groups.items() if keys]


def _differing(section: str, old: Server | Resources, new: Server | Resources) -> list[str]:
    return [f"{section}.{key}" for key, value in new if getattr(old, key) != value]
