"""Holds every call that differs between Windows and Linux."""

from __future__ import annotations

import contextlib
import ctypes
import getpass
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

if sys.platform != "win32":
    import fcntl

WINDOWS = sys.platform == "win32"
OS_NAME = "windows" if WINDOWS else sys.platform

# POSIX record locks belong to the process, so threads need a lock of their own.
_thread_locks: dict[str, threading.Lock] = {}


def has_cuda_driver() -> bool:
    """Tells whether the driver library loads. That is far quicker than importing the CUDA bindings."""
    try:
        ctypes.CDLL("nvcuda.dll" if WINDOWS else "libcuda.so.1")
    except OSError:
        return False
    return True


def usable_cores() -> int:
    """Returns how many cores this process may run on."""
    return (os.cpu_count() or 1) if sys.platform == "win32" else len(os.sched_getaffinity(0))


def load_library(path: Path) -> None:
    """Loads a shared library, and makes its symbols global.

    Windows looks for what it depends on in its own folder and on PATH, which Python's default leaves out.
    """
    load_with_altered_search_path = 8
    ctypes.CDLL(os.path.abspath(path), ctypes.RTLD_GLOBAL, winmode=load_with_altered_search_path)


def own_process_group() -> dict[str, Any]:
    """Returns Popen options that keep the terminal's Ctrl-C from a child, so that its parent decides when it stops."""
    if sys.platform == "win32":
        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def shell_quote(argument: str) -> str:
    """Quotes one argument as the user would type it."""
    if WINDOWS:
        return argument if shlex.quote(argument) == argument else '"' + argument.replace('"', '\\"') + '"'
    plain_in_double_quotes = not re.search(r'["$`!]|\\(\\|$)', argument)
    return f'"{argument}"' if "'" in argument and plain_in_double_quotes else shlex.quote(argument)


def replace(source: Path, target: Path) -> None:
    """Rename atomically. On Windows a reader or a virus scanner can block that for a moment."""
    for _ in range(40 if WINDOWS else 0):
        try:
            return os.replace(source, target)
        except PermissionError:
            if target.is_dir():
                raise
            time.sleep(0.05)
    os.replace(source, target)


def exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step. False where the OS or the file system cannot, as on Windows and NFS."""
    rename = None if WINDOWS else getattr(ctypes.CDLL(None), "renameat2", None)
    at_cwd, rename_exchange = -100, 2
    return rename is not None and not rename(at_cwd, os.fsencode(first), at_cwd, os.fsencode(second), rename_exchange)


def _library_lock(path: Path) -> contextlib.AbstractContextManager[Any]:
    import filelock  # slow to import, and a store hit takes no lock

    return filelock.FileLock(path)


@contextlib.contextmanager
def file_lock(path: Path) -> Iterator[None]:
    """Takes the lock that trtexec and Polygraphy take. The OS drops it if the process dies."""
    if sys.platform == "win32":
        with _library_lock(path):
            yield
    else:  # filelock uses flock there, which does not exclude their lockf
        with _thread_locks.setdefault(os.path.abspath(path), threading.Lock()), path.open("ab") as file:
            fcntl.lockf(file, fcntl.LOCK_EX)
            yield


def host_lock(name: str) -> contextlib.AbstractContextManager[Any]:
    """Returns a lock among this user's processes on this host. It never lives on a shared drive."""
    user = os.getuid() if sys.platform != "win32" else getpass.getuser()
    folder = Path(tempfile.gettempdir()) / f"pipeline-locks-{user}"
    folder.mkdir(exist_ok=True)
    return _library_lock(folder / hashlib.sha256(os.fsencode(name)).hexdigest()[:20])
