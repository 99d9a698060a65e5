"""Finds the output and the mask that `model.postprocess.pooling` and `normalize` apply to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pipeline.config.postprocess import PostprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.signature.info import Shape
from pipeline.core.signature.processing import Pooling
from pipeline.core.units import format_shape
from pipeline.data.padding import mask_of
from pipeline.sources.source_model import SourceModel

_USUAL_NAMES = ("last_hidden_state", "token_embeddings")


def find_pooling(source: SourceModel, at_opt: Mapping[str, Shape], settings: PostprocessSettings) -> Pooling:
    """Chooses among the float outputs. `at_opt` has those of their shapes that are known at the first opt."""
    outputs = {
        tensor.name: at_opt.get(tensor.name, tensor.shape)
        for tensor in source.info.outputs
        if "float" in tensor.dtype and (not source.outputs or tensor.name in source.outputs)
    }
    key, rank = ("pooling", 3) if settings.pooling else ("normalize", 2)
    fitting = [name for name, shape in outputs.items() if len(shape) == rank and isinstance(shape[-1], int)]
    candidates = [name for name in fitting if name in _USUAL_NAMES] or fitting
    if len(candidates) > 1:
        raise InputError(
            f"model.postprocess.{key} could apply to any of {', '.join(map(repr, candidates))}.",
            f"choose one, as with model.outputs=[{candidates[0]}].",
        )
    if not candidates:
        listed = ", ".join(f"'{name}' ({format_shape(shape)})" for name, shape in outputs.items()) or "none"
        form = "[batch, tokens, width]" if settings.pooling else "[batch, width]"
        raise InputError(
            f"model.postprocess.{key} needs a float output of {form}; the model has {listed}.",
            "leave it out if the model pools already." if settings.pooling else "add model.postprocess.pooling=mean.",
        )
    shape = outputs[candidates[0]]
    mask = _mask(source, candidates[0], shape) if settings.pooling in ("mean", "last") else None
    return Pooling(candidates[0], int(shape[-1]), settings.pooling, mask, settings.normalize)


def _mask(source: SourceModel, output: str, shape: Sequence[int | str]) -> str | None:
    """Returns the input that marks the output's padding. Without one, every token counts."""
    if (mask := mask_of(source.info.inputs)) is None:
        masks = [tensor.name for tensor in source.info.inputs if "mask" in tensor.name.lower()]
        if masks:
            raise InputError(
                f"model.postprocess.pooling cannot tell which tokens are padding from {', '.join(map(repr, masks))}.",
                "export the model with one input named attention_mask, of [batch, tokens], that is 0 for padding.",
            )
        return None
    if isinstance(shape[1], int) and shape[1] != source.opt[mask.name][1]:
        raise InputError(
            f"model.postprocess.pooling needs a value of '{mask.name}' for each vector of '{output}', but they are "
            f"{format_shape(source.opt[mask.name])} and {format_shape(shape)}.",
            "pool inside the model, or use model.postprocess.pooling=cls.",
        )
    return mask.name
