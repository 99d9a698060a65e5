"""Loads an Ultralytics model, with the metadata that its own exporter would write."""

from __future__ import annotations

import dataclasses
import os

from pipeline.sources.checkpoints.specs import ExportSpec
from pipeline.sources.checkpoints.torch_model import Tensors, TorchModel, class_names_saver, image_model


def load(spec: ExportSpec) -> TorchModel:
    """Loads the file. It is a pickle, so it comes only from a local path that the user named."""
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}  # read on import
    from ultralytics import YOLO

    loaded = YOLO(str(spec.checkpoint.path))
    model = loaded.model.float().eval().fuse(verbose=False)
    head = model.model[-1]
    # With `dynamic`, the head computes its anchors from each input instead of keeping those of the last one.
    head.export, head.format, head.dynamic = True, "onnx", True
    side = loaded.overrides.get("imgsz") or 640
    size = [side, side] if isinstance(side, int) else list(side)

    def call(inputs: Tensors) -> Tensors:
        outputs = model(inputs["images"])
        return {f"output{n}": tensor for n, tensor in enumerate(outputs if isinstance(outputs, tuple) else [outputs])}

    steps = {"resize": "center_crop", "rounding": "nearest"} if loaded.task == "classify" else {"resize": "letterbox"}
    described = image_model(model, call, (model.yaml.get("channels", 3), *size), steps, "images")
    metadata = {"author": "Ultralytics", "task": loaded.task, "stride": int(max(model.stride)), "imgsz": size}
    metadata |= {"names": loaded.names, "end2end": getattr(model, "end2end", False)}
    if loaded.task == "pose":
        metadata["kpt_shape"] = list(head.kpt_shape)
    return dataclasses.replace(
        described,
        metadata={key: str(value) for key, value in metadata.items()},
        save_processor=class_names_saver(type(model).__name__, list(loaded.names.values())),
    )
