"""`simd.local()`: a daemon for one program."""

import os
from collections.abc import Mapping
from typing import Any

from simd.host.folders import remove_tree
from simd_client.daemons.private import OwnedDaemon


def local(config: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> "PrivateDaemon":
    """Starts a daemon on free loopback ports. It ends with the `with` block, or else with this program.

    `config` is a config file's path, or the same content as a dict.
    """
    return PrivateDaemon(config)


class PrivateDaemon(OwnedDaemon):
    """It has an `address`, a `token`, a `pid` and a `log_file`."""

    def _remove_folder(self) -> None:
        remove_tree(self._folder)

    def __enter__(self) -> "PrivateDaemon":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
