"""Tells `cache prune` that a job is running, so that what the job has taken from the store stays there."""

from __future__ import annotations

import contextlib
import os
import platform
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from pipeline.core import files, system
from pipeline.core.errors import InputError

FORMAT = 1
# Anything younger may belong to work that is still going on, on a host whose processes we cannot see.
ABANDONED_AFTER_S = 24 * 3600
_PREFIX = ".running-"


@dataclass(frozen=True)
class _Lease:
    format: int
    host: str
    os: str
    pid: int


@contextlib.contextmanager
def held(root: Path) -> Iterator[None]:
    """Marks the store as in use by this process during the block.

    Using an entry touches it, so the lease's own time marks all that the job may depend on.
    """
    path = root / f"{_PREFIX}{secrets.token_hex(6)}"
    with contextlib.suppress(OSError):  # a read-only store still serves
        files.write_json(path, _Lease(FORMAT, platform.node(), system.OS_NAME, os.getpid()))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def running_jobs(root: Path) -> tuple[float | None, list[Path]]:
    """Returns when the oldest running job began, by the store's own clock, and the leases of jobs that were killed."""
    running, ended = [], []
    for path in root.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, InputError, msgspec.ValidationError):
            began = path.stat().st_mtime
            if _is_running(msgspec.convert(files.read_json(path), _Lease), began):
                running.append(began)
            else:
                ended.append(path)
    return min(running, default=None), ended


def _is_running(lease: _Lease, began: float) -> bool:
    import psutil

    if (lease.host, lease.os) == (platform.node(), system.OS_NAME):
        return psutil.pid_exists(lease.pid)
    return time.time() - began < ABANDONED_AFTER_S
