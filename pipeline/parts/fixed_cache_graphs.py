"""Stores the graphs that a generative model's engines are built from."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import keys
from pipeline.cache.entries import StoreEntry
from pipeline.core.record.generation import GenerationLayout
from pipeline.core.signature.info import Shape, TensorInfo
from pipeline.job_context import JobContext
from pipeline.runtime.generation.step_runner import DECODER, ENCODER, SAMPLER
from pipeline.sources.source_model import OnnxFile


@dataclass(frozen=True)
class FixedCacheSpec:
    """Holds all that decides the fixed-cache graphs, and so their key in the store."""

    decoder: OnnxFile
    encoder: OnnxFile | None
    max_length: int
    max_batch: int
    max_encoder_length: int
    encoder_shapes: dict[str, Shape]  # from the processor, for a file that leaves them open
    precision: str  # the decoder's, which decides the type that the encoder hands over


@dataclass(frozen=True)
class _Interfaces:
    layout: GenerationLayout
    inputs: dict[str, tuple[TensorInfo, ...]]  # by part
    outputs: dict[str, tuple[TensorInfo, ...]]
    source_inputs: tuple[TensorInfo, ...]


@dataclass(frozen=True)
class FixedCacheGraphs:
    """Refers to the stored graphs of the encoder, the decoder and the sampler, in the order in which they run."""

    layout: GenerationLayout
    inputs: dict[str, tuple[TensorInfo, ...]]  # by part
    outputs: dict[str, tuple[TensorInfo, ...]]
    source_inputs: tuple[TensorInfo, ...]  # of the user's decoder, with any open size of its cache filled in
    entry: StoreEntry

    def path(self, part: str) -> Path:
        """Returns a part's file."""
        return self.entry.folder / f"{part}.onnx"


def get_or_create(spec: FixedCacheSpec, context: JobContext) -> FixedCacheGraphs:
    """Returns the stored graphs, or rewrites the user's and adds the choice of tokens."""

    def make(folder: Path) -> _Interfaces:
        from pipeline.graph.files import load
        from pipeline.graph.generation import fixed_cache, output_layer, token_choice

        context.progress("giving the decoder a fixed cache", 0, None)
        fixed = fixed_cache.to_fixed_cache(
            _unshared(spec.decoder).copy(),
            _unshared(spec.encoder).copy() if spec.encoder else None,
            max_length=spec.max_length,
            max_batch=spec.max_batch,
            max_encoder_length=spec.max_encoder_length,
            encoder_shapes=spec.encoder_shapes,
            precision=spec.precision,
        )
        output_layer.separate_offset(fixed.decoder, fixed.layout)
        output_layer.pad_vocabulary(fixed.decoder, fixed.layout)
        token_choice.add_greedy_choice(fixed.decoder, fixed.layout)
        models = {ENCODER: fixed.encoder} if fixed.encoder else {}
        models |= {DECODER: fixed.decoder, SAMPLER: token_choice.sampler_model(fixed.layout.vocabulary_size)}
        for name, model in models.items():
            load.save(model, folder / f"{name}.onnx")
        described = {name: load.describe(model) for name, model in models.items()}
        return _Interfaces(
            fixed.layout,
            inputs={name: info.inputs for name, info in described.items()},
            outputs={name: info.outputs for name, info in described.items()},
            source_inputs=fixed.source_inputs,
        )

    stored = keys.get_or_create(context.store, "fixed_caches", spec, _Interfaces, make)
    made = stored.value
    in_order = {name: made.inputs[name] for name in (ENCODER, DECODER, SAMPLER) if name in made.inputs}
    return FixedCacheGraphs(made.layout, in_order, made.outputs, made.source_inputs, stored.entry)


def _unshared(file: OnnxFile) -> OnnxFile:
    """Takes over a file's loaded graph, so that its weights leave memory once the rewrite is done."""
    own = dataclasses.replace(file, loaded=list(file.loaded))
    file.loaded.clear()
    return own
