"""Keeps a worker from deleting shared memory that is someone else's.

Python has a process's resource tracker delete every block that the process opened. multiprocessing's children share
the trainer's tracker, but a worker has its own, which ends with it.
"""

from __future__ import annotations

import functools
from typing import Any

from simd.worker.building.import_hooks import after_import


def spare_those_of_others() -> None:
    after_import("multiprocessing.shared_memory", _track_only_what_is_created)


def _track_only_what_is_created(module: Any) -> None:
    from multiprocessing import resource_tracker

    begin, register = module.SharedMemory.__init__, resource_tracker.register

    @functools.wraps(begin)
    def open_or_create(self: Any, name: str | None = None, create: bool = False, *args: Any, **kwargs: Any) -> None:
        vars(resource_tracker)["register"] = register if create else lambda *_: None
        try:
            begin(self, name, create, *args, **kwargs)
        finally:
            vars(resource_tracker)["register"] = register

    module.SharedMemory.__init__ = open_or_create
