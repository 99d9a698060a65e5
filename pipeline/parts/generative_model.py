"""Implements the generative model: a decoder with a fixed cache, a sampler, and perhaps an encoder."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pipeline.config.generation import GenerationSettings
from pipeline.config.precision import QUANTIZED
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.generation import INPUT_IDS, LOGITS
from pipeline.core.record.parse import ParseFacts, ProcessorFacts
from pipeline.core.record.parts import PartsLayout
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.verify import VerifyFacts
from pipeline.core.signature.info import Shape
from pipeline.core.signature.shapes import Profile
from pipeline.core.signature.token_choice import NEXT_TOKEN
from pipeline.data.processor import Processor
from pipeline.graph.generation import profiles
from pipeline.job_context import JobContext
from pipeline.parts import fixed_cache_graphs, generative_calls, generative_files, generative_settings, part_settings
from pipeline.parts.fixed_cache_graphs import FixedCacheGraphs, FixedCacheSpec
from pipeline.parts.multipart_model import BuiltParts, Part, cannot_run
from pipeline.parts.part_files import PartFile
from pipeline.runtime.generation.options import GenerationOptions, checkpoint_options
from pipeline.runtime.generation.step_runner import DECODER, ENCODER, SAMPLER
from pipeline.sources import model_file
from pipeline.verify.generation import labels, reference, stage
from pipeline.verify.generation.source import GenerativeSource, ReferenceSpec
from pipeline.verify.metrics.tensor_errors import TOLERANCES

_USUAL_SAMPLES, _QUANTIZED_SAMPLES, _CALIBRATION_SAMPLES = 8, 16, 32
_AS_ONE_ENGINE = (
    "For one engine that does not generate, give model.onnx= with no generation.max_length, or add verify.task=tokens "
    "to a checkpoint."
)


def parse(named: Mapping[str, PartFile], settings: Settings, context: JobContext) -> GenerativeModel:
    """Finds the decoder, any encoder and the processor, and gives the decoder a fixed cache."""
    generative_settings.refuse_unusable(settings)
    roles = generative_files.roles_of(named)
    settings = dataclasses.replace(settings, model=generative_files.named_by_role(settings.model, roles, context))
    part_settings.check_names(settings, [*roles, SAMPLER])
    decoder, encoder = named[roles[DECODER]], named[roles[ENCODER]] if ENCODER in roles else None
    processor = generative_files.find_processor(settings, str(decoder.settings.onnx), context)
    reads_text = bool(encoder and any(tensor.name == INPUT_IDS for tensor in encoder.info.inputs))
    sizes = generative_settings.with_lengths(
        settings.generation, processor, has_encoder=bool(encoder), has_text_encoder=reads_text
    )
    assert sizes.max_length
    spec = FixedCacheSpec(
        decoder=decoder.file,
        encoder=encoder.file if encoder else None,
        max_length=sizes.max_length,
        max_batch=sizes.max_batch,
        max_encoder_length=sizes.max_encoder_length,
        encoder_shapes=_open_shapes(encoder, processor) if encoder and processor and not reads_text else {},
        precision=part_settings.precision_of(DECODER, settings),
    )
    try:
        graphs = fixed_cache_graphs.get_or_create(spec, context)
    except InputError as error:
        raise InputError(error.message, error.fix if encoder else f"{error.fix} {_AS_ONE_ENGINE}") from error
    source = GenerativeSource(
        decoder=decoder.file,
        decoder_inputs=graphs.source_inputs,
        encoder=spec.encoder,
        encoder_inputs=graphs.inputs.get(ENCODER, ()),
        layout=graphs.layout,
        processor=processor,
    )
    options = _options(source, context)
    return GenerativeModel(settings, source, graphs, options, _facts(settings, [*named.values()], source, graphs))


def _open_shapes(encoder: PartFile, processor: Processor) -> dict[str, Shape]:
    """Returns the processor's shape for each input of audio or images whose size the encoder's file leaves open."""
    open_inputs = [tensor for tensor in encoder.info.inputs if any(isinstance(size, str) for size in tensor.shape[1:])]
    shape = processor.features_shape if open_inputs else None
    return {tensor.name: (1, *shape) for tensor in open_inputs if shape and len(tensor.shape) == 1 + len(shape)}


def _options(source: GenerativeSource, context: JobContext) -> GenerationOptions:
    """Returns the checkpoint's rules for generating, but greedy, since two sides can only be compared that way."""
    options, warnings = checkpoint_options(source.processor)
    for warning in warnings:
        context.warn(warning)
    if source.processor is None:
        context.note("no processor was found, so generate takes token ids and knows no end token. Set model.processor.")
    if source.encoder and options.decoder_start_token_id is None and options.bos_token_id is None:
        context.note("the decoder's start token is not known, so it is checked with token 0.")
        options = options.changed(decoder_start_token_id=0)
    return options.changed(do_sample=False)


def _lossiest(precisions: Iterable[str]) -> str:
    return max(precisions, key=lambda precision: TOLERANCES[precision].rms_error)


def _facts(
    settings: Settings, originals: Sequence[PartFile], source: GenerativeSource, graphs: FixedCacheGraphs
) -> ParseFacts:
    """Describes the whole model by what goes into its first part and by the choice that comes out of its decoder."""
    infos, processor = [part.info for part in originals], source.processor
    inputs = source.encoder_inputs or tuple(tensor for tensor in graphs.inputs[DECODER] if tensor.name == INPUT_IDS)
    return ParseFacts(
        model=model_file.model_name(settings.model),
        untrained=False,
        source=str(source.decoder.path),
        sha256=files.fingerprint([part.file.digest for part in originals]) if source.encoder else source.decoder.digest,
        inputs=inputs,
        outputs=tuple(tensor for tensor in graphs.outputs[DECODER] if tensor.name in (LOGITS, NEXT_TOKEN)),
        opset=max(info.opset for info in infos),
        ir_version=max(info.ir_version for info in infos),
        nodes=sum(info.nodes for info in infos),
        parameters=sum(info.parameters for info in infos),
        precision=_lossiest(info.precision for info in infos),
        profiles=(),
        processor=ProcessorFacts(str(processor.folder), processor.digest) if processor else None,
    )


@dataclass(frozen=True)
class GenerativeModel:
    """Gives the driver a generative model's parts, and verifies and times what they generate."""

    settings: Settings
    source: GenerativeSource
    graphs: FixedCacheGraphs
    options: GenerationOptions
    facts: ParseFacts

    @property
    def layout(self) -> PartsLayout:
        """Returns how `open_engine` is to run the parts together."""
        return PartsLayout(generation=self.graphs.layout)

    def parts(self, context: JobContext) -> Sequence[Part]:
        """Returns the parts, with the calls that were recorded while the source model's text was fed to them."""
        if self.settings.verify.labels:  # so that a mistake in them shows before anything is built
            labels.labels_for(
                self.settings.verify.labels, reference.get_or_create(self._to_verify(context), context).index
            )
        checked = generative_calls.record(self.graphs, self._to_verify(context), context, calibrates=False)
        calibrating = {}
        if self._is_quantized and self.settings.calibration.data:
            calibrating = generative_calls.record(self.graphs, self._to_calibrate(context), context, calibrates=True)
        return [
            Part(
                name,
                self.graphs.path(name),
                profiles=self._profiles(name),
                verify_calls=checked[name],
                calibration_calls=calibrating.get(name),
                overrides=generative_settings.overrides_of(name, self.graphs.outputs[name], self.settings),
            )
            for name in self.graphs.inputs
        ]

    def _profiles(self, part: str) -> tuple[Profile, ...]:
        make = profiles.decoder_profiles if part == DECODER else profiles.encoder_profiles
        return make(self.graphs.layout, self.graphs.inputs[part])

    @property
    def _is_quantized(self) -> bool:
        precisions = {part_settings.precision_of(name, self.settings) for name in self.graphs.inputs}
        return not precisions.union(self.settings.tuning.precisions if self.settings.tune else ()).isdisjoint(QUANTIZED)

    @property
    def _shares_data(self) -> bool:
        """Tells whether calibration's data has to serve the check as well."""
        calibration, verify = self.settings.calibration.data, self.settings.verify.data
        return self._is_quantized and calibration is not None and verify in (None, calibration)

    def _to_verify(self, context: JobContext) -> ReferenceSpec:
        verify, sizes = self.settings.verify, self.settings.generation
        path = verify.data or self.settings.calibration.data
        usual = _QUANTIZED_SAMPLES if self._is_quantized else _USUAL_SAMPLES
        most_tokens = sizes.max_new_tokens
        if verify.labels and self.source.encoder and most_tokens == GenerationSettings.max_new_tokens:
            most_tokens = self.graphs.layout.max_length  # a transcript that is cut short would count as wrong
        return ReferenceSpec(
            source=self.source,
            options=self.options.changed(max_new_tokens=most_tokens),
            data=context.data_at(path, verify.labels) if path else None,
            count=verify.batches * sizes.max_batch if verify.batches else usual,
            seed=verify.seed,
            half=0 if self._shares_data else None,
        )

    def _to_calibrate(self, context: JobContext) -> ReferenceSpec:
        calibration = self.settings.calibration
        assert calibration.data
        return dataclasses.replace(
            self._to_verify(context),
            data=context.data_at(calibration.data, self.settings.verify.labels),
            count=min(calibration.batches, _CALIBRATION_SAMPLES),
            half=1 if self._shares_data else None,
        )

    def retry(self, part: str, error: PipelineError, context: JobContext) -> None:
        """Returns None, since a generative model has only one division into parts."""

    def verify(self, parts: BuiltParts, context: JobContext) -> StageResult[VerifyFacts]:
        """Compares what the graphs, and the engines where they can run, generate with what the source model does."""
        built = stage.BuiltGenerator(
            builds={name: part.build for name, part in parts.items() if part.build},
            precision=_lossiest(str(part.effective_precision) for name, part in parts.items() if name != SAMPLER),
            cannot_run=cannot_run(parts),
        )
        return stage.run_verify(self._to_verify(context), built, self.settings.verify, context)

    def benchmark(self, parts: BuiltParts, context: JobContext) -> StageResult[BenchmarkFacts]:
        """Times a generation from the first sample."""
        from pipeline.tuning import generation_benchmark

        plans = {name: part.build.plan for name, part in parts.items() if part.build and part.build.plan}
        prompt = reference.get_or_create(self._to_verify(context), context).prompt_as_given(0)
        return generation_benchmark.benchmark(plans, self.graphs.layout, prompt, self.options, self.settings, context)
