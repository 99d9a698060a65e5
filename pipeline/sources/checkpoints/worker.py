"""Holds the calls that the PyTorch child process answers. Importing this module does not import torch."""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core.errors import InputError, PipelineError
from pipeline.core.record.parse import CheckpointComparison
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Point, Profile
from pipeline.sources.checkpoints.checkpoint import Checkpoint
from pipeline.sources.model_storage import MODEL_FILE, is_disk_error

if TYPE_CHECKING:
    from pipeline.sources.checkpoints.torch_model import TorchModel

REVISION = 1  # raise it when a checkpoint would be converted differently
PROCESSOR = "processor"
log = logging.getLogger(__name__)
_loaded: list[TorchModel] = []  # a process serves one checkpoint


@dataclass(frozen=True)
class ExportSpec:
    """Holds everything that decides which ONNX graph a checkpoint becomes."""

    checkpoint: Checkpoint
    versions: dict[str, str]
    profiles: tuple[Profile, ...]  # the shapes that the user gave for inputs by name
    dynamic_batch: bool  # for a `model.module`, whose sizes are otherwise those of its examples
    token_vectors: bool  # leave out the model's own head or pooling, since the user asked for another
    revision: int = REVISION


@dataclass(frozen=True)
class ExportedGraph:
    """Describes a stored ONNX graph, and what its checkpoint knows."""

    model: str
    inputs: tuple[TensorInfo, ...]
    settings: dict[str, Any]  # by dotted key
    notes: tuple[str, ...] = ()
    dependencies: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ComparedGraph:
    """Holds a comparison of an ONNX graph with its checkpoint, which it passed."""

    comparisons: tuple[CheckpointComparison, ...]
    limit: float


def first_line(error: BaseException) -> str:
    """Returns an error's type and the first line of its message."""
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0][:300]}".rstrip(" .:")


@contextlib.contextmanager
def failing_as(problem: str, fix: str) -> Iterator[None]:
    """Turns whatever a library or the user's code raises into an input error, and logs its traceback."""
    try:
        yield
    except (PipelineError, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, OSError) and is_disk_error(error) and not isinstance(error, FileNotFoundError):
            raise
        log.info("%s", problem, exc_info=True)
        raise InputError(f"{problem}: {first_line(error)}.", fix) from error


def _model(spec: ExportSpec) -> TorchModel:
    if not _loaded:
        if spec.checkpoint.library != "module":
            os.environ["HF_HUB_OFFLINE"] = "1"  # all that a checkpoint may use is in its folder
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        with failing_as(f"cannot load '{spec.checkpoint.name}'", "the log has the traceback."):
            loader = importlib.import_module(f"{__package__}.from_{spec.checkpoint.library}")
            _loaded.append(loader.load(spec))
    return _loaded[0]


def dependencies(spec: ExportSpec) -> dict[str, str]:
    """Loads the checkpoint, and returns the sha256 of each further file that this read."""
    return _model(spec).dependencies


def export(spec: ExportSpec, folder: Path) -> ExportedGraph:
    """Writes the ONNX graph and the processor's files into a folder."""
    from pipeline.sources.checkpoints import onnx_export

    model = _model(spec)
    inputs = onnx_export.export(model, spec, folder / MODEL_FILE)
    if model.save_processor:
        (folder / PROCESSOR).mkdir()
        model.save_processor(folder / PROCESSOR)
    return ExportedGraph(spec.checkpoint.name, inputs, model.settings, model.notes, model.dependencies)


def compare(spec: ExportSpec, graph: Path, points: Sequence[Point]) -> ComparedGraph:
    """Runs the ONNX graph and the checkpoint at each of these shapes, and raises an error where they differ."""
    from pipeline.sources.checkpoints import comparison

    return ComparedGraph(comparison.compare(_model(spec), graph, points), comparison.LIMIT)
