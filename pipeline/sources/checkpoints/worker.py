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
    from pipeline.sources.checkpoints.generative_model import GenerativeModel
    from pipeline.sources.checkpoints.torch_model import TorchModel

PROCESSOR = "processor"
_loaded: list[TorchModel | GenerativeModel] = []  # a process serves one checkpoint


def _model(spec: ExportSpec) -> TorchModel | GenerativeModel:
    if not _loaded:
        if spec.checkpoint.library != "module":
            os.environ["HF_HUB_OFFLINE"] = "1"  # all that a checkpoint may use is in its folder
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        with failing_as(f"cannot load '{spec.checkpoint.name}'", "the log has the traceback."):
            loader = importlib.import_module(f"{__package__}.from_{spec.checkpoint.library}")
            _loaded.append(loader.load(spec))
    return _loaded[0]


def graph_file(folder: Path, part: str | None) -> Path:
    """Returns where an export keeps its graph, or that of one of its parts."""
    return folder / (f"{part}.onnx" if part else MODEL_FILE)


def dependencies(spec: ExportSpec) -> dict[str, str]:
    """Loads the checkpoint, and returns the sha256 of each further file that this read."""
    return _model(spec).dependencies


def export(spec: ExportSpec, folder: Path) -> ExportedGraph:
    """Writes the ONNX graph, or one for each part, and the processor's files into a folder."""
    from pipeline.sources.checkpoints import free_image_size, onnx_export
    from pipeline.sources.checkpoints.torch_model import TorchModel

    if isinstance(model := _model(spec), TorchModel):
        is_free = model.image_sizes and (spec.names_image_size or not spec.profiles)
        exporter = free_image_size if is_free else onnx_export
        graph = exporter.export(model, spec, graph_file(folder, None))
    else:
        parts = {name: onnx_export.export(part, spec, graph_file(folder, name)) for name, part in model.parts.items()}
        graph = ExportedGraph(spec.checkpoint.name, (), model.settings, parts=parts, limits=model.limits)
    if model.save_processor:
        (folder / PROCESSOR).mkdir()
        model.save_processor(folder / PROCESSOR)
    return graph


def compare(spec: ExportSpec, folder: Path, part: str | None, points: Sequence[Point]) -> ComparedGraph:
    """Runs the ONNX graph and the checkpoint at each of these shapes, and raises an error where they differ."""
    from pipeline.sources.checkpoints import comparison
    from pipeline.sources.checkpoints.torch_model import TorchModel

    loaded = _model(spec)
    model = loaded if isinstance(loaded, TorchModel) else loaded.parts[str(part)]
    return ComparedGraph(comparison.compare(model, graph_file(folder, part), points), comparison.LIMIT)
