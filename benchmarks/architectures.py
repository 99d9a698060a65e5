"""Exports common architectures from PyTorch with seeded random weights: python -m benchmarks.architectures DIR

They need torch, torchvision, timm and transformers, and nothing is downloaded. The small forms have the same layers
at a smaller batch and size, for checking patterns and verdicts on a CPU.
"""

from __future__ import annotations

import argparse
import dataclasses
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
    field: str | int | None = None  # where the module returns several things, the one to keep
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # further arguments of each call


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


def _unet_module(channels: int, widths: Sequence[int], *, rank: int) -> Any:
    """Makes a U-Net for inputs with this many channels and spatial axes."""
    import torch
    from torch import nn

    conv, deconv, norm, pool = (
        getattr(nn, f"{kind}{rank}d") for kind in ("Conv", "ConvTranspose", "BatchNorm", "MaxPool")
    )

    def block(inputs: int, outputs: int) -> Any:
        convs = (conv(width, outputs, 3, padding=1, bias=False) for width in (inputs, outputs))
        return nn.Sequential(*(layer for first in convs for layer in (first, norm(outputs), nn.ReLU())))

    class UNet(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.down = nn.ModuleList(map(block, (channels, *widths), widths))
            self.up = nn.ModuleList(deconv(2 * width, width, 2, 2) for width in widths[-2::-1])
            self.join = nn.ModuleList(block(2 * width, width) for width in widths[-2::-1])
            self.pool, self.head = pool(2), conv(widths[0], 2, 1)

        def forward(self, x: Any) -> Any:
            skips = [self.down[0](x)]
            for down in self.down[1:]:
                skips.append(down(self.pool(skips[-1])))
            x = skips.pop()
            for up, join in zip(self.up, self.join, strict=True):
                x = join(torch.cat([skips.pop(), up(x)], 1))
            return self.head(x)

    return UNet()


def _unet(small: bool) -> Network:
    return Network(_unet_module(3, (32, 64, 128, 256, 512), rank=2), _images(small))


def _unet3d(small: bool) -> Network:
    import torch

    side = 16 if small else 64
    return Network(_unet_module(1, (16, 32, 64, 128), rank=3), {"volume": torch.rand(1, 1, side, side, side)})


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
    module = transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=2 if small else 4))
    inputs = {"audio": torch.rand(1, 8000 if small else 160_000)}
    return Network(module, inputs, "last_hidden_state", "last_hidden_state")


def _raft(small: bool) -> Network:
    import torch

    module = import_module("torchvision.models.optical_flow").raft_small()
    # Trained weights move pixels several places, and fresh ones by less than fp16 resolves in a coordinate.
    module.update_block.flow_head.conv2.weight.data *= 6
    size = (128, 128) if small else (384, 512)
    inputs = {name: torch.rand(1, 3, *size) for name in ("image1", "image2")}
    return Network(module, inputs, "flow", field=-1, options={"num_flow_updates": 2 if small else 4})


def _video(name: str) -> Callable[[bool], Network]:
    def make(small: bool) -> Network:
        import torch

        clips = torch.rand((1, 3, 4, 32, 32) if small else (2, 3, 16, 112, 112))
        return Network(import_module("torchvision.models").get_model(name, weights=None), {"clips": clips})

    return make


def _timm(name: str, side: int = 224) -> Callable[[bool], Network]:
    def make(small: bool) -> Network:
        return Network(import_module("timm").create_model(name), _images(small, side))

    return make


def _inception(small: bool) -> Network:
    import torch

    module = import_module("torchvision.models").inception_v3(aux_logits=False, init_weights=False)
    return Network(module, {"images": torch.rand((1, 3, 96, 96) if small else (8, 3, 299, 299))})


def _hifigan(small: bool) -> Network:
    import torch

    transformers = import_module("transformers")
    module = transformers.SpeechT5HifiGan(transformers.SpeechT5HifiGanConfig(normalize_before=False))
    for layer in module.modules():  # the model's own initializer leaves a waveform that ignores the input
        if isinstance(layer, torch.nn.Conv1d | torch.nn.ConvTranspose1d):
            layer.reset_parameters()
    return Network(module, {"spectrogram": torch.rand(1, 16 if small else 256, 80)}, "waveform")


def _depth_anything(small: bool) -> Network:
    import torch

    transformers, side = import_module("transformers"), 70 if small else 518
    module = transformers.DepthAnythingForDepthEstimation(transformers.DepthAnythingConfig())
    for layer in module.modules():  # the model's own initializer leaves a depth map of zeros
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            layer.reset_parameters()
    torch.nn.init.ones_(module.head.conv3.bias)
    return Network(module, {"images": torch.rand(1, 3, side, side)}, "depth", "predicted_depth")


def _t5_encoder(small: bool) -> Network:
    transformers = import_module("transformers")
    config = transformers.T5Config(num_layers=2 if small else _LAYERS, feed_forward_proj="gated-gelu")
    inputs = _tokens(small, config.vocab_size)
    return Network(transformers.T5EncoderModel(config), inputs, "last_hidden_state", "last_hidden_state")


def _retinanet(small: bool) -> Network:
    """Makes RetinaNet on ResNet-18, as far as its raw box offsets and class logits."""
    import torch

    detection = import_module("torchvision.models.detection")
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet18",
        weights=None,
        norm_layer=torch.nn.BatchNorm2d,
        returned_layers=[2, 3, 4],
        extra_blocks=import_module("torchvision.ops.feature_pyramid_network").LastLevelP6P7(256, 256),
    )

    class Heads(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.backbone, self.head = backbone, detection.RetinaNet(backbone, num_classes=20).head

        def forward(self, images: Any) -> Any:
            heads = self.head(list(self.backbone(images).values()))
            return torch.cat([heads["bbox_regression"], heads["cls_logits"]], -1)

    return Network(Heads(), _images(small, 640, 1), "heads")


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
    "hrnet": _timm("hrnet_w18", 256),
    "sam": _sam,
    "mobilenet_v2": _classifier("mobilenet_v2"),
    "resnext": _classifier("resnext50_32x4d"),
    "squeezenet": _classifier("squeezenet1_1"),
    "mnasnet": _classifier("mnasnet1_0"),
    "lraspp": _lraspp,
    "segformer": _segformer,
    "whisper_encoder": _whisper_encoder,
    "wav2vec2": _wav2vec2,
    "raft": _raft,
    "r3d": _video("r3d_18"),
}
_HELD_OUT: dict[str, Callable[[bool], Network]] = {
    "densenet": _classifier("densenet121"),
    "inception_v3": _inception,
    "mobilevit": _timm("mobilevit_xs", 256),
    "repvgg": _timm("repvgg_a1"),
    "r2plus1d": _video("r2plus1d_18"),
    "unet3d": _unet3d,
    "retinanet": _retinanet,
    "depth_anything": _depth_anything,
    "hifigan": _hifigan,
    "t5_encoder": _t5_encoder,
}
COMMON = ("resnet50", "vit", "shufflenet_v2", "deeplab_v3", "convnext", "mobilenet_v3", "bert", "gpt2", "yolov5n")
# In each of these, a few layers take far longer than their arithmetic and traffic need.
SLOW_LAYERS = ("wav2vec2", "raft", "r3d", "sam", "hrnet")
# These show whether the gains carry over. That holds only while nobody changes the search or a form to suit them.
HELD_OUT = tuple(_HELD_OUT)
ALL = (*_NETWORKS, "yolov5n")  # for the verdict benchmark, and for work on the search


def _like_trained(network: Network) -> None:
    """Makes fresh weights behave like trained ones. The exporter merges zeros, and activations vanish or grow."""
    import torch

    norms = [
        layer for layer in network.module.modules() if isinstance(layer, torch.nn.BatchNorm2d | torch.nn.BatchNorm3d)
    ]
    for parameter in network.module.parameters():
        if parameter.min() == parameter.max():
            parameter.add_(0.05 * torch.randn_like(parameter))
    for norm in norms:
        norm.bias.add_(1)  # with half of each layer's units off, a deep random network magnifies every rounding error
        norm.momentum = 1.0
        norm.train()
    if norms:
        (images,) = network.inputs.values()
        most = 128 if images.ndim == 4 else 32
        network.module(torch.rand(4, images.shape[1], *(min(side, most) for side in images.shape[2:])))
    for norm in norms:
        norm.running_var.clamp_(min=float(norm.running_var.mean()))
        norm.eval()


def torch_network(name: str, *, small: bool = False) -> Network:
    """Returns an architecture as a module that takes its inputs in order and returns one tensor."""
    import torch

    torch.manual_seed(0)
    network = (_NETWORKS | _HELD_OUT)[name](small)

    class OneOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.net = network.module

        def forward(self, first: Any, *others: Any) -> Any:
            named = dict(zip(list(network.inputs)[1:], others, strict=True))
            result = self.net(first, **named, **network.options)
            return result if network.field is None else result[network.field]

    module = OneOutput().eval()
    with torch.no_grad():
        _like_trained(network)
    return Network(module, network.inputs, network.output)


def export_network(network: Network, path: Path, *, dynamo: bool = False) -> None:
    """Writes what `torch_network` returned as an ONNX file."""
    import torch

    with files.replacing(path) as temporary, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            network.module,
            tuple(network.inputs.values()),
            temporary,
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
        if name == "yolov5n":
            files.write_bytes(path, _yolov5n().SerializeToString())
        else:
            export_network(torch_network(name, small=small), path, dynamo=dynamo)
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
    parser.add_argument("--only", nargs="+", choices=(*ALL, *HELD_OUT), default=ALL)
    parser.add_argument("--small", action="store_true", help="batch 2, 64 pixels, 16 tokens, 2 transformer layers")
    parser.add_argument("--dynamo", action="store_true", help="use PyTorch's newer exporter")
    parser.add_argument("--workers", type=int, help="processes to export in; one for each core by default")
    arguments = parser.parse_args()
    made = export_all(
        arguments.only, arguments.folder, small=arguments.small, dynamo=arguments.dynamo, workers=arguments.workers
    )
    print(*made.values(), sep="\n")
