"""Provides trained models and real data for the accuracy benchmarks: `python -m benchmarks.trained [NAME ...]`.

Everything is kept in $PIPELINE_MODELS, outside the project. Three models come from Hugging Face and are exported once,
which needs torch and transformers; the others are copied from $PIPELINE_SHARED/models. The photographs are those that
scikit-image, scikit-learn and Matplotlib ship. They are few, so each set is made of seeded crops and flips: the
calibration and held-out sets share photographs, but no crop, and they share no text.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.units import format_shape

FOLDER = Path(os.environ.get("PIPELINE_MODELS", Path.home() / ".cache" / "pipeline-benchmarks"))
SHARED = Path(os.environ.get("PIPELINE_SHARED", Path(__file__).resolve().parents[2] / "shared"))
SAMPLES = {"calibration": 64, "held_out": 256}
TOKENS = 32
_PEOPLE = ("skimage/data/astronaut.png", "matplotlib/mpl-data/sample_data/grace_hopper.jpg", "skimage/data/camera.png")
_OBJECTS = (*_PEOPLE, *(f"skimage/data/{name}.png" for name in ("chelsea", "coffee", "motorcycle_left")))
_SCENES = (
    *_OBJECTS,
    *(f"skimage/data/{name}" for name in ("rocket.jpg", "coins.png", "clock_motion.png", "brick.png")),
    *(f"sklearn/datasets/images/{name}.jpg" for name in ("china", "flower")),
)
_PHOTOGRAPHS = {"people": _PEOPLE, "objects": _OBJECTS, "scenes": _SCENES}
_IMAGENET = PreprocessSettings(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@dataclass(frozen=True)
class Trained:
    """Describes a trained model, and the data that suits it."""

    name: str
    task: str
    make: Callable[[Path], object]
    input: str
    shape: tuple[int, ...]
    subject: str  # a key of _PHOTOGRAPHS, or "text"
    preprocess: PreprocessSettings = field(default_factory=PreprocessSettings)

    @property
    def onnx(self) -> Path:
        """Returns the model's ONNX file, which is made on first use."""
        path = FOLDER / f"{self.name}.onnx"
        if not path.exists():
            with files.replacing(path) as temporary:
                self.make(temporary)
        return path

    def data(self, split: str) -> Path:
        """Returns what `calibration.data` and `verify.data` take. `split` is a key of SAMPLES."""
        path = FOLDER / self.subject / (f"{split}.npy" if self.subject == "text" else split)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            temporary = files.temporary_beside(path)
            _write_text(temporary, split) if self.subject == "text" else _write_crops(temporary, self.subject, split)
            temporary.rename(path)
        return path

    def overrides(self) -> list[str]:
        """Returns the model, its shape and its preprocessing, for a command line."""
        chosen = {
            "resize": self.preprocess.resize,
            "mean": list(self.preprocess.mean),
            "std": list(self.preprocess.std),
        }
        return [
            f"model.onnx={self.onnx.as_posix()}",
            f"shapes={self.input}:{format_shape(self.shape)}",
            *(f"model.preprocess.{key}={value}".replace(" ", "") for key, value in chosen.items()),
        ]

    def feeds(self, split: str, count: int) -> Iterator[dict[str, np.ndarray]]:
        """Yields the first samples of a set, each as a batch of one."""
        from pipeline.core.signature.info import TensorInfo
        from pipeline.graph.vision.images import ImageInput

        if self.subject == "text":
            return ({self.input: row[None]} for row in np.load(self.data(split))[:count])
        image = ImageInput(TensorInfo(self.input, "float32", self.shape), self.shape, self.preprocess)
        return ({self.input: image.read(file)} for file in sorted(self.data(split).iterdir())[:count])


def _write_crops(folder: Path, subject: str, split: str) -> None:
    photographs = [Image.open(path).convert("RGB") for name in _PHOTOGRAPHS[subject] if (path := _package_file(name))]
    rng = np.random.default_rng(list(SAMPLES).index(split))
    folder.mkdir()
    for index in range(SAMPLES[split]):
        photograph = photographs[index % len(photographs)]
        whole = np.array(photograph.size)
        size = whole * rng.uniform(0.6, 1) * rng.uniform(0.85, 1, 2)
        start = (whole - size) * rng.random(2) * (1, 0.3 if subject == "people" else 1)  # heads are near the top
        crop = photograph.crop((*start, *(start + size)))
        (ImageOps.mirror(crop) if rng.random() < 0.5 else crop).save(folder / f"{index:03}.jpg", quality=92)


def _package_file(name: str) -> Path | None:
    package, _, rest = name.partition("/")
    if (spec := find_spec(package)) and spec.origin:
        return Path(spec.origin).parent / rest
    if package == "skimage":
        raise InputError("the photographs are missing.", "pip install scikit-image scikit-learn matplotlib")
    print(f"{package} is not installed, so {name} is left out, and figures will differ from the published ones.")
    return None


def _write_text(path: Path, split: str) -> None:
    """Writes the opening tokens of paragraphs of Python's language reference, which every Python carries."""
    from pydoc_data.topics import topics

    from huggingface_hub import hf_hub_download

    tokenizer = import_module("tokenizers").Tokenizer.from_file(
        hf_hub_download("distilbert/distilgpt2", "tokenizer.json")
    )
    paragraphs = {" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")}
    prose = [tokenizer.encode(text).ids for text in sorted(paragraphs) if re.match(r"[A-Z][a-z]* [a-z]", text)]
    rows = np.random.default_rng(0).permutation(np.unique([ids[:TOKENS] for ids in prose if ids[TOKENS:]], axis=0))
    with path.open("wb") as file:
        np.save(file, (rows if split == "calibration" else rows[::-1])[: SAMPLES[split]].astype(np.int64))


def _copy(name: str) -> Callable[[Path], object]:
    def make(path: Path) -> None:
        if not (source := SHARED / "models" / name).exists():
            raise InputError(f"'{source}' is missing.", "set PIPELINE_SHARED to the folder that holds models/.")
        shutil.copyfile(source, path)

    return make


def _yolov5n(path: Path) -> None:
    """Writes YOLOv5n in fp32. The published file is in fp16, and once widened it converts like any other."""
    import onnx_ir as ir

    from pipeline.graph.edit import DT
    from pipeline.graph.files.normalize import load_normalized
    from pipeline.graph.precision.retype import retype

    _copy("yolov5n_fp16.onnx")(path)
    model = load_normalized(path)
    retype(model, lambda node: DT.FLOAT, io=DT.FLOAT)
    path.write_bytes(ir.to_proto(model).SerializeToString())


def _export(network: Any, path: Path, name: str, example: np.ndarray, outputs: list[str], **fixed: object) -> None:
    import torch

    class Chosen(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, value: Any) -> Any:
            results = self.network(value, **fixed)
            return tuple(results[output] for output in outputs)

    axes = {tensor: {0: "batch"} for tensor in (name, *outputs)}
    names = {"input_names": [name], "output_names": outputs, "dynamic_axes": axes}
    with torch.no_grad():
        torch.onnx.export(Chosen().eval(), (torch.tensor(example),), str(path), opset_version=17, dynamo=False, **names)


def _resnet50(path: Path) -> None:

    network = import_module("transformers").AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    _export(network, path, "pixel_values", np.zeros((1, 3, 224, 224), np.float32), ["logits"])


def _distilgpt2(path: Path) -> None:
    import torch

    network = import_module("transformers").AutoModelForCausalLM.from_pretrained(
        "distilbert/distilgpt2", attn_implementation="eager"
    )
    causal = torch.full((1, 1, TOKENS, TOKENS), -1e4).triu(1)  # the library's own mask needs operators that ONNX lacks
    example = np.ones((1, TOKENS), np.int64)
    _export(network, path, "input_ids", example, ["logits"], use_cache=False, attention_mask=causal)


def _detr(path: Path) -> None:
    """Exports DETR.

    Its checkpoint names timm's ResNet, which needs torchvision. Transformers' own has the same weights.
    """
    from huggingface_hub import hf_hub_download

    renames: dict[str, Any] = {
        r"model\.conv1": "model.embedder.embedder.convolution",
        r"model\.bn1": "model.embedder.embedder.normalization",
        r"layer(\d)\.(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers.{match[2]}",
        r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
        r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
        r"downsample\.0": "shortcut.convolution",
        r"downsample\.1": "shortcut.normalization",
    }
    weights = import_module("safetensors.torch").load_file(
        hf_hub_download("facebook/detr-resnet-50", "model.safetensors")
    )
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    library = import_module("transformers")
    config = library.DetrConfig(backbone_config=library.ResNetConfig(out_features=["stage4"]), num_labels=91)
    network, report = library.DetrForObjectDetection.from_pretrained(
        None, config=config, state_dict=weights, attn_implementation="eager", output_loading_info=True
    )
    if report["missing_keys"]:
        raise RuntimeError(f"DETR's checkpoint lacks {sorted(report['missing_keys'])[:5]}")
    _export(network, path, "pixel_values", np.zeros((1, 3, 320, 320), np.float32), ["logits", "pred_boxes"])


_FACES = PreprocessSettings(mean=(127 / 255,), std=(128 / 255,))
_LETTERBOX = PreprocessSettings(resize="letterbox")
MODELS = {
    model.name: model
    for model in (
        Trained(
            "resnet50",
            "classes",
            _resnet50,
            input="pixel_values",
            shape=(1, 3, 224, 224),
            subject="scenes",
            preprocess=_IMAGENET,
        ),
        Trained(
            "yolov5n",
            "detections",
            _yolov5n,
            input="images",
            shape=(1, 3, 640, 640),
            subject="objects",
            preprocess=_LETTERBOX,
        ),
        Trained(
            "ultraface",
            "detections",
            _copy("ultraface_rfb320.onnx"),
            input="input",
            shape=(1, 3, 240, 320),
            subject="people",
            preprocess=_FACES,
        ),
        Trained(
            "detr",
            "detections",
            _detr,
            input="pixel_values",
            shape=(1, 3, 320, 320),
            subject="objects",
            preprocess=_IMAGENET,
        ),
        Trained(
            "mediapipe", "masks", _copy("mediapipe.onnx"), input="input_1:0", shape=(1, 144, 256, 3), subject="people"
        ),
        Trained(
            "super_resolution",
            "images",
            _copy("super_resolution.onnx"),
            input="input",
            shape=(1, 1, 224, 224),
            subject="scenes",
        ),
        Trained("distilgpt2", "tokens", _distilgpt2, input="input_ids", shape=(1, TOKENS), subject="text"),
    )
}


def main() -> None:
    """Prepares the chosen models and their data, and prints the overrides for each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(MODELS)}; all by default")
    for name in parser.parse_args().names or MODELS:
        model = MODELS[name]
        print(
            *model.overrides(), f"calibration.data={model.data('calibration')}", f"verify.data={model.data('held_out')}"
        )


if __name__ == "__main__":
    main()
