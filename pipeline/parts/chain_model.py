"""Implements the chain: a model whose parts run once each, in order, joined by the names of their tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from pipeline.config import options
from pipeline.config.precision import QUANTIZED
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.overrides import Overrides
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.parse import ParseFacts
from pipeline.core.record.parts import ChainLayout, ChainStep, PartsLayout
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.verify import VerifyFacts
from pipeline.job_context import JobContext
from pipeline.parts import chain_inputs, part_settings
from pipeline.parts.check_variants import CheckVariants
from pipeline.parts.multipart_model import BuiltParts, MultipartModel, Part
from pipeline.sources import parse_stage
from pipeline.sources.samples import Samples
from pipeline.sources.source_model import OnnxFile

# Each of these wraps one engine's graph, around the model's own inputs or outputs.
_FOR_ONE_ENGINE = ("model.postprocess", "model.preprocess.frame", "casting.uint8_inputs")


@dataclass(frozen=True)
class WholeModel:
    """Holds the model that a chain is verified against, and the samples that it is verified on."""

    facts: ParseFacts
    samples: Samples


def parse_whole(settings: Settings, context: JobContext, joined_from: Sequence[OnnxFile] = ()) -> WholeModel:
    """Parses `model.onnx` as the whole of a chain, so without asking TensorRT about it."""
    _refuse_wrapping(settings)
    spec = dataclasses.replace(parse_stage.ParseSpec.of(settings), in_parts=True)
    parsed = parse_stage.run_parse(spec, context)
    assert parsed.step.facts
    source = dataclasses.replace(parsed.source, joined_from=tuple(joined_from))
    # One quantized part is enough for the whole to need more samples, and some that calibration has not seen.
    precisions = [part_settings.precision_of(name, settings) for name in settings.model.parts or ()]
    precision = next((name for name in precisions if name in QUANTIZED), settings.precision)
    samples = Samples.of(dataclasses.replace(settings, precision=precision), source, parsed.peak_bytes, context)
    return WholeModel(parsed.step.facts, samples)


def _refuse_wrapping(settings: Settings) -> None:
    for key, setting in options.walk(Settings):
        is_wrapping = key in _FOR_ONE_ENGINE or key.rpartition(".")[0] in _FOR_ONE_ENGINE
        if is_wrapping and attrgetter(key)(settings) != setting.default:
            raise InputError(
                f"{key} changes the graph of a single engine, and cannot apply to a model in several parts.",
                "leave it out, and do that step in your own code or as a further part.",
            )


@dataclass(frozen=True)
class ChainModel:
    """Gives the driver a chain's parts, and verifies and times them together.

    Of `pieces`, only the name, the file, the runtime and any profiles and overrides need to be set.
    """

    settings: Settings
    whole: WholeModel
    chain: ChainLayout
    pieces: Sequence[Part]
    variants: CheckVariants = field(default_factory=CheckVariants)
    divide_anew: Callable[[str, PipelineError], MultipartModel | None] | None = None  # after that part's failure

    @property
    def facts(self) -> ParseFacts:
        """Returns what the parse stage records of the whole model."""
        return self.whole.facts

    @property
    def layout(self) -> PartsLayout:
        """Returns how `open_engine` is to run the parts together."""
        return PartsLayout(chain=self.chain)

    def parts(self, context: JobContext) -> Sequence[Part]:
        """Returns the parts with their recorded inputs and complete profiles."""
        completed = chain_inputs.complete(self.pieces, self.chain, self.whole.samples, self.settings, context)
        steps = {step.part: step for step in self.chain.steps}
        return [
            dataclasses.replace(part, overrides=self._task_of(steps[part.name]) | part.overrides) for part in completed
        ]

    def _task_of(self, step: ChainStep) -> Overrides:
        """Has a part's inner outputs judged as plain tensors, and those of the model by their task."""
        verify = self.settings.verify
        inner = [name for name in step.outputs if name not in self.chain.outputs]
        if set(step.outputs) == set(self.chain.outputs):
            limits = {"verify.min_agreement": verify.min_agreement, "verify.min_psnr_db": verify.min_psnr_db}
            return {"verify.task": verify.task} | limits
        declared = verify.task if isinstance(verify.task, dict) else {}
        tasks = {name: task for name, task in declared.items() if name in step.outputs}
        return {"verify.task": tasks | dict.fromkeys(inner, "tensors") or None}

    def verify(self, parts: BuiltParts, context: JobContext) -> StageResult[VerifyFacts]:
        """Checks the prepared graphs together, and the engines together where they can run."""
        from pipeline.parts import chain_checks  # loads numpy

        return chain_checks.verify(self.chain, parts, self.whole.samples, self.settings, self.variants, context)

    def benchmark(self, parts: BuiltParts, context: JobContext) -> StageResult[BenchmarkFacts]:
        """Times calls of the whole chain."""
        from pipeline.parts import chain_checks

        return chain_checks.benchmark(self.chain, parts, self.whole.samples, self.settings.benchmark, context)
