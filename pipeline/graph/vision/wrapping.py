"""Puts the work around a model into its graph: frames in, detections, best classes or embeddings out.

Only plain operators with fixed output shapes are used, so the engine needs no plugin and fits a CUDA graph.
"""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from pipeline.core.signature.processing import PrePostProcessing
from pipeline.graph.edit import prune
from pipeline.graph.files.normalize import at_opset
from pipeline.graph.vision.detections import detect
from pipeline.graph.vision.images import ImageInput
from pipeline.graph.vision.inputs import take_frames
from pipeline.graph.vision.pooling import pool
from pipeline.graph.vision.ranking import rank

_OPSET = 11  # Resize has sizes, and GatherElements exists


def wrap(
    model: ir.Model, framing: PrePostProcessing, images: Mapping[str, ImageInput], *, uncrowded: bool = False
) -> ir.Model:
    """Adds the preprocessing and postprocessing to a model.

    This comes after the precision is set, so that they are computed in fp32 whatever the model uses.
    """
    model = at_opset(model, _OPSET, "model.preprocess.frame" if framing.frames else "model.postprocess")
    for frame in framing.frames:
        take_frames(model, frame, images[frame.input])
    if framing.detector:
        detect(model, framing.detector, framing.boxes_frame, uncrowded=uncrowded)
    if framing.ranking:
        rank(model, framing.ranking)
    if framing.pooling:
        pool(model, framing.pooling)
    prune(model)
    return model
