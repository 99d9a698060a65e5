"""Starts the TensorRT process before the command line is read.

Starting CUDA takes about a second, and reading the configs half of one. Here they overlap, and the main process need
not start CUDA at all, since that process describes the driver for it.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os

from pipeline.core import system
from pipeline.core.errors import BuildError
from pipeline.core.process import ChildProcess, in_background
from pipeline.trt.capabilities import CLASSIC, RTX
from pipeline.trt.cuda import devices

_started: list[tuple[ChildProcess, object]] = []


def _surroundings() -> object:
    return dict(os.environ), os.getcwd()


def start() -> None:
    """Starts a process that the next job may take, if this host has an NVIDIA driver."""
    if system.has_cuda_driver():
        child = ChildProcess("TensorRT")
        child.post(_load_libraries)
        _started.append((child, _surroundings()))


def _load_libraries() -> None:
    in_background(_import_tensorrt)
    devices.find_driver()


def _import_tensorrt() -> None:
    backends = [name for name in (CLASSIC, RTX) if importlib.util.find_spec(name)]
    if len(backends) == 1:  # of two, the settings choose
        importlib.import_module(backends[0])
    importlib.import_module("pipeline.runtime.remote")


def take() -> ChildProcess:
    """Returns the process that was started early, or else a new one.

    Hydra may have changed the folder or CUDA_VISIBLE_DEVICES since, and then the early one does not serve.
    """
    if not _started:
        return ChildProcess("TensorRT")
    child, surroundings = _started.pop()
    if surroundings != _surroundings():
        child.close()
        return child

    def ask_child() -> devices.Driver | None:
        with contextlib.suppress(BuildError):
            return child.call(devices.find_driver)
        return None

    devices.ask_first(ask_child)
    return child


def discard() -> None:
    """Ends the process that was started early, if no job has taken it."""
    while _started:
        _started.pop()[0].retire()
