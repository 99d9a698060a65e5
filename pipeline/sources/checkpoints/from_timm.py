"""Loads a timm model, with the preprocessing that it was evaluated with."""

from __future__ import annotations

import dataclasses
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config

from pipeline.core.errors import InputError
from pipeline.sources.checkpoints.checkpoint import USE_MODULE, read_config
from pipeline.sources.checkpoints.specs import ExportSpec
from pipeline.sources.checkpoints.torch_model import TorchModel, class_names_saver, image_model


def load(spec: ExportSpec) -> TorchModel:
    """Loads the folder. The output is `logits`, or `embedding` for a model with no classifier."""
    folder = spec.checkpoint.path
    assert folder
    config = read_config(folder / "config.json")
    if not timm.is_model(architecture := config["architecture"]):
        raise InputError(
            f"timm {timm.__version__} does not know the architecture '{architecture}' of '{spec.checkpoint.name}'.",
            f"upgrade timm, or {USE_MODULE}",
        )
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, exportable=True).eval()
    data = resolve_model_data_config(model)
    steps: dict[str, Any] = {"mean": list(data["mean"]), "std": list(data["std"])}
    if data["crop_mode"] == "border":
        steps["resize"] = "letterbox"
    elif data["crop_mode"] != "squash" or data["crop_pct"] < 1:
        resize = "stretch_crop" if data["crop_mode"] == "squash" else "center_crop"
        steps |= {"resize": resize, "crop_fraction": min(1, data["crop_pct"]), "rounding": "nearest"}
    if data["interpolation"] == "bicubic":
        steps["interpolation"] = "bicubic"
    output, task = ("logits", "classes") if model.num_classes else ("embedding", "embeddings")
    described = image_model(model, lambda inputs: {output: model(inputs["pixel_values"])}, data["input_size"], steps)
    names = _class_names(model, config)
    return dataclasses.replace(
        described,
        settings=described.settings | {"verify.task": task},
        save_processor=class_names_saver("TimmWrapperForImageClassification", names) if names else None,
    )


def _class_names(model: Any, config: dict[str, Any]) -> list[str]:
    if names := config.get("label_names"):
        return list(names) if isinstance(names, list) else [names.get(str(n), str(n)) for n in range(model.num_classes)]
    if subset := infer_imagenet_subset(model):
        imagenet = ImageNetInfo(subset)
        return [imagenet.index_to_description(index) for index in range(model.num_classes)]
    return []
