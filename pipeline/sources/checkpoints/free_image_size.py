"""Exports an image model with a dynamic height and width, or at one size if tracing cannot keep those dynamic."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import Any

import sympy
import torch

from pipeline.core.errors import InputError, VerificationError
from pipeline.core.signature.shapes import Point, ShapeRange
from pipeline.sources.checkpoints import comparison, onnx_export
from pipeline.sources.checkpoints.specs import BATCH, HEIGHT, WIDTH, ExportedGraph, ExportSpec
from pipeline.sources.checkpoints.torch_model import Tensors, TorchModel, default_profile

_SIZES_TRIED = 8  # of each side
_MOST_TERMS = 64  # DETR's sizes reach 15. Swin's double with each stage, and then take many minutes to trace.
log = logging.getLogger(__name__)


class _ExpressionLimit(torch.overrides.TorchFunctionMode):
    """Stops tracing when the symbolic expression for a tensor's size grows too long."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        returned = function(*arguments, **(keywords or {}))
        for size in returned.shape if isinstance(returned, torch.Tensor) else ():
            if isinstance(size, torch.SymInt) and len(list(sympy.preorder_traversal(size.node.expr))) > _MOST_TERMS:
                raise ValueError("its inner sizes depend on the image's in too many steps to trace")
        return returned


def export(model: TorchModel, spec: ExportSpec, path: Path) -> ExportedGraph:
    """Writes the graph of a model that has `image_sizes`, and describes it."""
    assert model.image_sizes
    sizes, ((name, (batch, channels, _, _)),) = model.image_sizes, model.shapes.items()
    # Images of different sizes cannot share a batch, and the engine's scratch memory is that of its max shape.
    profiles = default_profile([name], 1, channels, *zip(sizes.min, sizes.opt, sizes.max, strict=True))
    free = dataclasses.replace(
        model,
        shapes={name: (batch, channels, *sizes.opt)},
        dynamic_axes={name: {0: BATCH, 2: HEIGHT, 3: WIDTH}},
        settings=model.settings | {"model.profiles": profiles},
    )

    def checked(traced: TorchModel, *, strict: bool) -> ExportedGraph:
        graph = onnx_export.export(traced, spec, path, strict=strict)
        comparison.compare(free, path, _small_points(graph, channels, sizes))
        return graph

    def call_with_limit(inputs: Tensors) -> Any:
        with _ExpressionLimit():
            return model.call(inputs)

    try:
        try:
            return checked(dataclasses.replace(free, call=call_with_limit), strict=False)
        except VerificationError:  # int(size) freezes that size, except under TorchDynamo, which traces less code
            return checked(free, strict=True)
    except (InputError, VerificationError) as error:
        log.info("The export with a dynamic height and width failed", exc_info=True)
        note = f"the engine takes one image size, since a dynamic one failed: {error.message}"
        return onnx_export.export(dataclasses.replace(model, notes=(*model.notes, note)), spec, path)


def _small_points(graph: ExportedGraph, channels: int, sizes: ShapeRange) -> list[Point]:
    """Returns shapes near the min whose sides leave many remainders, since padding code branches on those.

    The sizes that tracing left in doubt come too. The profile's own corners are compared later, as for any model.
    """
    name, multiple = graph.inputs[0].name, graph.settings["model.preprocess.side_multiple"]
    sides = [min(sizes.min[0] + multiple * sum(range(step + 1)), sizes.max[0]) for step in range(_SIZES_TRIED)]
    uneven: list[Point] = [{name: (1, channels, *size)} for size in zip(sides, reversed(sides), strict=True)]
    least, usual, most = ((1, channels, *size) for size in (sizes.min, sizes.opt, sizes.max))
    doubtful = graph.points_to_compare([{name: ShapeRange(least, usual, most)}])
    return uneven + [point for point in doubtful if point[name] not in (usual, most)]
