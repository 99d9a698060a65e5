"""Exports common architectures from PyTorch with seeded random weights: python -m benchmarks.architectures DIR

They need torch, torchvision, timm and transformers, and nothing is downloaded. The small forms have the same layers
at a smaller batch and size, for checking patterns and verdicts on a CPU.
"""

from __future__ import annotations

import argparse
import multiprocessing
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import onnx

from pipeline.core import files
from pipeline.sources import builtin_models

_OPSET = 17
_LAYERS = 6  # of a transformer
_TOKENS = 128


@dataclass(frozen=True)
class Network:
    """Holds a torch module, and the inputs that it is traced with."""

    module: Any
    inputs: dict[str, Any]
    output: str = "logits"
    field: str | None = None  # where the module returns several things, the one to keep


def _images(small: bool, side: int = 224, batch: int = 8) -> dict[str, Any]:
    import torch

    return {"images": torch.rand((2, 3, 64, 64) if small else (batch, 3, side, side))}


def _classifier(name: str) -> Callable[[bool], Network]:
    def make(small: bool) -> Network:
        return Network(import_module("torchvision.models").get_model(name, weights=None), _images(small))

    return make


def _vit(small: bool) -> Network:
    models, inputs = import_module("torchvision.models"), _images(small)
    return Network(
        models.VisionTransformer(inputs["images"].shape[-1], 16, 2 if small else _LAYERS, 12, 768, 3072), inputs
    )


def _deeplab(small: bool) -> Network:
    module = import_module("torchvision.models.segmentation").deeplabv3_resnet50(weights=None, weights_backbone=None)
    return Network(module, _images(small, 512, 1), field="out")


def _unet(small: bool) -> Network:
    import torch
    from torch import nn

    def block(inputs: int, outputs: int) -> Any:
        convs = (nn.Conv2d(width, outputs, 3, padding=1, bias=False) for width in (inputs, outputs))
        return nn.Sequential(*(layer for conv in convs for layer in (conv, nn.BatchNorm2d(outputs), nn.ReLU())))

    class UNet(nn.Module):
        def __init__(self, widths: Sequence[int]) -> None:
            super().__init__()
            self.down = nn.ModuleList(map(block, (3, *widths), widths))
            self.up = nn.ModuleList(nn.ConvTranspose2d(2 * width, width, 2, 2) for width in widths[-2::-1])
            self.join = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
            self.head = nn.Conv2d(widths[0], 2, 1)

        def forward(self, x: Any) -> Any:
            skips = [self.down[0](x)]
            for down in self.down[1:]:
                skips.append(down(nn.functional.max_pool2d(skips[-1], 2)))
            x = skips.pop()
            for up, join in zip(self.up, self.join, strict=True):
                x = join(torch.cat([skips.pop(), up(x)], 1))
            return self.head(x)

    return Network(UNet((32, 64, 128, 256, 512)), _images(small))


def _tokens(small: bool, vocabulary: int) -> dict[str, Any]:
    import torch

    ids = torch.randint(vocabulary, (2, 16) if small else (8, _TOKENS))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def _bert(small: bool) -> Network:
    transformers = import_module("transformers")
    config = transformers.BertConfig(num_hidden_layers=2 if small else _LAYERS)
    module = transformers.BertModel(config, add_pooling_layer=False)
    return Network(module, _tokens(small, config.vocab_size), "last_hidden_state", "last_hidden_state")


def _gpt2(small: bool) -> Network:
    transformers = import_module("transformers")
    config = transformers.GPT2Config(n_layer=2 if small else _LAYERS, use_cache=False)
    return Network(transformers.GPT2LMHeadModel(config), _tokens(small, config.vocab_size), field="logits")


def _hrnet(small: bool) -> Network:
    return Network(import_module("timm").create_model("hrnet_w18"), _images(small))


def _lraspp(small: bool) -> Network:
    models = import_module("torchvision.models.segmentation")
    return Network(models.lraspp_mobilenet_v3_large(weights_backbone=None), _images(small, 512, 1), field="out")


def _sam(small: bool) -> Network:
    """Makes three blocks of Segment Anything's image encoder. The second attends globally, the others in windows."""
    import torch

    transformers, side = import_module("transformers"), 256 if small else 1024
    # The default initializer range, 1e-10, is meant to be overwritten by a checkpoint.
    config = transformers.SamVisionConfig(
        num_hidden_layers=3, global_attn_indexes=[1], image_size=side, initializer_range=0.02
    )
    module = transformers.SamVisionModel(config)
    return Network(module, {"images": torch.rand(1, 3, side, side)}, "features", "last_hidden_state")


def _segformer(small: bool) -> Network:
    transformers = import_module("transformers")
    module = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=19))
    return Network(module, _images(small, 512, 1), field="logits")


def _whisper_encoder(small: bool) -> Network:
    import torch

    transformers, frames = import_module("transformers"), 128 if small else 3000
    config = transformers.WhisperConfig(encoder_layers=2 if small else 4, max_source_positions=frames // 2)
    module = import_module("transformers.models.whisper.modeling_whisper").WhisperEncoder(config)
    inputs = {"spectrogram": torch.rand(1, config.num_mel_bins, frames)}
    return Network(module, inputs, "last_hidden_state", "last_hidden_state")


def _wav2vec2(small: bool) -> Network:
    import torch

    transformers = import_module("transformers")
    module = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=2 if small else _LAYERS))
    inputs = {"audio": torch.rand(1, 8000 if small else 160_000)}
    return Network(module, inputs, "last_hidden_state", "last_hidden_state")


_NETWORKS: dict[str, Callable[[bool], Network]] = {
    "resnet50": _classifier("resnet50"),
    "vit": _vit,
    "shufflenet_v2": _classifier("shufflenet_v2_x1_0"),
    "deeplab_v3": _deeplab,
    "convnext": _classifier("convnext_tiny"),
    "mobilenet_v3": _classifier("mobilenet_v3_large"),
    "bert": _bert,
    "gpt2": _gpt2,
    "efficientnet": _classifier("efficientnet_b0"),
    "regnet": _classifier("regnet_y_800mf"),
    "swin": _classifier("swin_t"),
    "googlenet": _classifier("googlenet"),
    "unet": _unet,
    "hrnet": _hrnet,
    "sam": _sam,
    "mobilenet_v2": _classifier("mobilenet_v2"),
    "resnext": _classifier("resnext50_32x4d"),
    "squeezenet": _classifier("squeezenet1_1"),
    "mnasnet": _classifier("mnasnet1_0"),
    "lraspp": _lraspp,
    "segformer": _segformer,
    "whisper_encoder": _whisper_encoder,
    "wav2vec2": _wav2vec2,
}
COMMON = ("resnet50", "vit", "shufflenet_v2", "deeplab_v3", "convnext", "mobilenet_v3", "bert", "gpt2", "yolov5n")
# These have no target. They show whether the gains carry over.
OTHERS = ("efficientnet", "regnet", "swin", "googlenet", "unet")
ALL = (*_NETWORKS, "yolov5n")  # for the verdict benchmark


def _like_trained(network: Network) -> None:
    """Makes fresh weights behave like trained ones. The exporter merges zeros, and activations vanish or grow."""
    import torch

    norms = [layer for layer in network.module.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for parameter in network.module.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(0.05 * torch.randn_like(parameter))
    for norm in norms:
        norm.bias.add_(1)  # with half of each layer's units off, a deep random network magnifies every rounding error
        norm.momentum = 1.0
        norm.train()
    if norms:
        (images,) = network.inputs.values()
        network.module(torch.rand(4, 3, *(min(side, 128) for side in images.shape[2:])))
    for norm in norms:
        norm.running_var.clamp_(min=float(norm.running_var.mean()))
        norm.eval()


def _export_torch(name: str, path: Path, small: bool, dynamo: bool) -> None:
    import torch

    torch.manual_seed(0)
    network = _NETWORKS[name](small)

    class OneOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = network.module

        def forward(self, *inputs: Any) -> Any:
            result = (
                self.net(*inputs) if len(inputs) == 1 else self.net(**dict(zip(network.inputs, inputs, strict=True)))
            )
            return result[network.field] if network.field else result

    module = OneOutput().eval()
    with torch.no_grad():
        _like_trained(network)
    torch.onnx.export(
        module,
        tuple(network.inputs.values()),
        path,
        input_names=list(network.inputs),
        output_names=[network.output],
        opset_version=18 if dynamo else _OPSET,
        dynamo=dynamo,
        external_data=False,
        verbose=False,
    )


def _yolov5n() -> onnx.ModelProto:
    """Generates YOLOv5n at batch 1 and with the decoded output alone, as Ultralytics exports it."""
    model = builtin_models.generate("yolov5", 0.5)
    del model.graph.output[1:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return model


def export(name: str, folder: Path, *, small: bool = False, dynamo: bool = False) -> Path:
    """Writes the model's file unless it is there, and returns it. `dynamo` picks PyTorch's newer exporter."""
    path = folder / f"{name}{'_small' if small else ''}{'_dynamo' if dynamo else ''}.onnx"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with files.replacing(path) as temporary, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if name == "yolov5n":
                temporary.write_bytes(_yolov5n().SerializeToString())
            else:
                _export_torch(name, temporary, small, dynamo)
    return path


def export_all(
    names: Sequence[str], folder: Path, *, small: bool = False, dynamo: bool = False, workers: int | None = None
) -> dict[str, Path]:
    """Exports these models in parallel processes."""
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        started = {name: pool.submit(export, name, folder, small=small, dynamo=dynamo) for name in names}
        return {name: future.result() for name, future in started.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=ALL, default=ALL)
    parser.add_argument("--small", action="store_true", help="batch 2, 64 pixels, 16 tokens, 2 transformer layers")
    parser.add_argument("--dynamo", action="store_true", help="use PyTorch's newer exporter")
    parser.add_argument("--workers", type=int, help="processes to export in; one for each core by default")
    arguments = parser.parse_args()
    made = export_all(
        arguments.only, arguments.folder, small=arguments.small, dynamo=arguments.dynamo, workers=arguments.workers
    )
    print(*made.values(), sep="\n")
