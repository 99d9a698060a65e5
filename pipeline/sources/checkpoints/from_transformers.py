"""Loads a transformers model of text, images or audio, with its own processor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from pipeline.core.errors import InputError
from pipeline.core.signature.shapes import Point, ShapeRange
from pipeline.sources.checkpoints import generative_model, image_preprocessing
from pipeline.sources.checkpoints.checkpoint import LANGUAGE_MODELS, USE_MODULE, read_config
from pipeline.sources.checkpoints.generative_model import GenerativeModel
from pipeline.sources.checkpoints.specs import BATCH, ExportSpec
from pipeline.sources.checkpoints.text_model import text_model
from pipeline.sources.checkpoints.torch_model import Tensors, TorchModel, default_profile, image_model

# Eager attention exports as the plain products and softmax that TensorRT fuses.
LOADING = {"dtype": torch.float32, "attn_implementation": "eager", "weights_only": True}
_TASKS = {  # by the end of the architecture's name
    "ForSequenceClassification": "classes",
    "ForImageClassification": "classes",
    "ForAudioClassification": "classes",
    "ForTokenClassification": "entities",
    "ForQuestionAnswering": "spans",
    "ForCTC": "transcripts",
    "ForObjectDetection": "detections",
    "ForSemanticSegmentation": "masks",
    "ForDepthEstimation": "depth",
    "ForMaskedLM": "tokens",
    **dict.fromkeys(LANGUAGE_MODELS, "tokens"),
}
_ANSWERS = ("logits", "start_logits", "end_logits", "pred_boxes", "pred_masks", "predicted_depth")
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "vocab.json")
_SCORES_ONLY = (
    "this engine scores whole texts. For one that generates, leave out verify.task, batch, shapes, model.profiles, "
    "model.outputs, model.constants and model.postprocess."
)
_OTHER_STEPS = (
    "the checkpoint's processor resizes or pads images in a way that model.preprocess cannot describe, so answers for "
    "image files may differ from its library's. Give the size of your images with shapes=pixel_values:1x3xHxW, or "
    "prepare them with that library and give them as .npy files."
)
Call = Callable[[Tensors], Tensors]


def read_architecture(folder: Path, name: str) -> Any:
    """Returns the transformers class that saved a folder, or raises an error if transformers has no such class."""
    config = read_config(folder / "config.json")
    architecture = (config.get("architectures") or ["AutoModel"])[0]
    model_class = getattr(transformers, architecture, None)
    is_known = config.get("model_type") in transformers.CONFIG_MAPPING
    is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    if is_known and (is_model or architecture == "AutoModel"):
        return model_class
    if "auto_map" in config:
        raise InputError(f"'{name}' needs its own code, and a checkpoint's code is never run.", USE_MODULE)
    unknown = architecture if is_known else config.get("model_type")
    raise InputError(
        f"transformers {transformers.__version__} does not know the architecture '{unknown}' of '{name}'.",
        f"upgrade transformers, or {USE_MODULE}",
    )


def load(spec: ExportSpec) -> TorchModel | GenerativeModel:
    """Loads the folder. Outputs keep the names that transformers gives them."""
    folder, name = spec.checkpoint.path, spec.checkpoint.name
    assert folder
    model_class = read_architecture(folder, name)
    model, loading = model_class.from_pretrained(folder, trust_remote_code=False, output_loading_info=True, **LOADING)
    model = (model.base_model if spec.token_vectors else model).eval()
    describe = {"input_ids": _text, "pixel_values": _images, "input_values": _audio}.get(model.main_input_name)
    notes: tuple[str, ...] = ()
    is_language_model = type(model).__name__.endswith(LANGUAGE_MODELS)
    if model.can_generate() and (model.config.is_encoder_decoder or (is_language_model and not spec.one_pass)):
        if generative := generative_model.describe(model, _tokenizer(folder), folder, name):
            _outputs_without_weights(generative.parts.values(), model, loading["missing_keys"], name)
            return generative
        notes = (f"'{name}' has no plain cache of keys and values, so its engine scores texts and cannot generate.",)
    elif is_language_model:
        notes = (_SCORES_ONLY,)
    if describe is None or (model.can_generate() and model.main_input_name != "input_ids"):
        raise InputError(
            f"'{name}' is a {type(model).__name__}, which is not one pass over text, images or a waveform.",
            f"pick the part to build, such as its encoder: {USE_MODULE}",
        )
    model.config.use_cache = False
    untrained: set[str] = set()

    def call(inputs: Tensors) -> Tensors:
        returned = model(**inputs, return_dict=True)
        outputs = {key: value for key, value in returned.items() if torch.is_tensor(value) and key not in untrained}
        answers = ("last_hidden_state",) if spec.token_vectors else _ANSWERS
        return {key: value for key, value in outputs.items() if key in answers} or outputs

    described = describe(model, call, folder)
    untrained |= _outputs_without_weights([described], model, loading["missing_keys"], name)
    task = next((task for ending, task in _TASKS.items() if type(model).__name__.endswith(ending)), None)
    if task == "classes" and model.config.num_labels == 1:
        task = "rankings"
    settings = described.settings | ({"verify.task": task} if task else {})
    return dataclasses.replace(described, settings=settings, notes=described.notes + notes)


def _outputs_without_weights(parts: Iterable[TorchModel], model: Any, missing: Collection[str], name: str) -> set[str]:
    """Returns the outputs to leave out because the checkpoint lacks their weights, which may only be a pooler's.

    transformers fills missing weights at random. Some serve only in training, so NaN shows which reach an output.
    """
    if not missing:
        return set()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            if key in missing:
                parameter.fill_(math.nan)
        outputs = [output for part in parts for output in part.run(part.make_inputs(part.shapes)).items()]
    reached = {key for key, tensor in outputs if tensor.isnan().any()}
    if reached - {"pooler_output"}:
        raise InputError(
            f"'{name}' lacks weights that its outputs need, such as {', '.join(sorted(missing)[:3])}.",
            "check `architectures` in its config.json, or save the trained model again.",
        )
    return reached


def _tokenizer(folder: Path) -> Any:
    if any((folder / file).is_file() for file in _TOKENIZER_FILES):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return None


def _text(model: Any, call: Call, folder: Path) -> TorchModel:
    tokenizer = _tokenizer(folder)
    return text_model(model, call, model, tokenizer, int(tokenizer.model_max_length) if tokenizer else 2**31)


def _images(model: Any, call: Call, folder: Path) -> TorchModel:
    channels = getattr(model.config, "num_channels", 3)
    if not any((folder / file).is_file() for file in ("preprocessor_config.json", "processor_config.json")):
        side = getattr(model.config, "image_size", 224)
        described = image_model(model, call, (channels, *((side, side) if isinstance(side, int) else side)), {})
        return dataclasses.replace(described, save_processor=model.config.save_pretrained)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    size, steps = image_preprocessing.resized(processor), image_preprocessing.pixel_steps(processor)

    def save_processor(target: Path) -> None:
        for part in (model.config, processor):
            part.save_pretrained(target)

    sizes = None
    if not image_preprocessing.keeps_proportions(processor):
        steps |= image_preprocessing.crop_steps(processor, steps)
    elif proportional := image_preprocessing.proportional_steps(processor):
        steps, sizes = steps | proportional[0], proportional[1]
    is_matched = image_preprocessing.is_matched(processor, steps, sizes or ShapeRange(size, size, size))
    described = image_model(model, call, (channels, *size), steps)
    return dataclasses.replace(
        described, save_processor=save_processor, image_sizes=sizes, notes=() if is_matched else (_OTHER_STEPS,)
    )


def _audio(model: Any, call: Call, folder: Path) -> TorchModel:
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
    if getattr(extractor, "feature_size", 1) != 1 or hasattr(extractor, "num_mel_bins"):
        raise InputError(f"{type(model).__name__} takes a spectrogram, and only waveforms are supported.", USE_MODULE)
    tokenizer, rate = _tokenizer(folder), extractor.sampling_rate
    names = ["input_values", *(["attention_mask"] if extractor.return_attention_mask else [])]

    def make_inputs(point: Point) -> Tensors:
        waveforms = torch.randn(point["input_values"], generator=torch.Generator().manual_seed(0))
        mask = torch.ones(waveforms.shape, dtype=torch.int64)
        mask[1:, mask.shape[1] * 3 // 4 :] = 0
        return dict(zip(names, (waveforms, mask), strict=False))

    def save_processor(target: Path) -> None:
        for part in (model.config, extractor, *([tokenizer] if tokenizer else [])):
            part.save_pretrained(target)

    return TorchModel(
        model,
        call,
        shapes=dict.fromkeys(names, (2, rate)),
        make_inputs=make_inputs,
        dynamic_axes={name: {0: BATCH, 1: "samples"} for name in names},
        settings={"model.profiles": default_profile(names, 1, (rate // 10, 5 * rate, 30 * rate))},
        save_processor=save_processor,
    )
