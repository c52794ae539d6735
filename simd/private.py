"""What `simd.local()` returns: a daemon for one program."""

from simd.host.folders import remove_tree
from simd_client.daemons.private import OwnedDaemon


class PrivateDaemon(OwnedDaemon):
    """It has an `address`, a `token`, a `pid` and a `log_file`."""

    def _remove_folder(self) -> None:
        remove_tree(self._folder)

    def __enter__(self) -> "PrivateDaemon":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
