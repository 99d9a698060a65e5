"""Holds the calls that the PyTorch child process answers. Importing this module does not import torch."""

from __future__ import annotations

import importlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.core.signature.shapes import Point
from pipeline.sources.checkpoints.failures import failing_as
from pipeline.sources.checkpoints.specs import ComparedGraph, ExportedGraph, ExportSpec
from pipeline.sources.model_storage import MODEL_FILE

if TYPE_CHECKING:
    from pipeline.sources.checkpoints.torch_model import TorchModel

PROCESSOR = "processor"
_loaded: list[TorchModel] = []  # a process serves one checkpoint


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
    graph = onnx_export.export(model, spec, folder / MODEL_FILE)
    if model.save_processor:
        (folder / PROCESSOR).mkdir()
        model.save_processor(folder / PROCESSOR)
    return graph


def compare(spec: ExportSpec, graph: Path, points: Sequence[Point]) -> ComparedGraph:
    """Runs the ONNX graph and the checkpoint at each of these shapes, and raises an error where they differ."""
    from pipeline.sources.checkpoints import comparison

    return ComparedGraph(comparison.compare(_model(spec), graph, points), comparison.LIMIT)
