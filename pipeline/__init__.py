"""Declarative ONNX-to-TensorRT builds. `run` is the pipeline, and `open_engine` runs what it built."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import BuildError, GateError, InputError, PipelineError, VerificationError

if TYPE_CHECKING:
    from pipeline.api import Run, run
    from pipeline.runtime.engine import Engine
    from pipeline.runtime.opening import open_engine

__version__ = "0.1.0"
__all__ = [
    "BuildError",
    "Engine",
    "GateError",
    "InputError",
    "PipelineError",
    "Run",
    "VerificationError",
    "open_engine",
    "run",
]

# Loaded on first use: the command line and the child processes import this package too.
_LAZY = {"run": "api", "Run": "api", "open_engine": "runtime.opening", "Engine": "runtime.engine"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'pipeline' has no attribute '{name}'")
    return getattr(importlib.import_module(f"pipeline.{_LAZY[name]}"), name)
