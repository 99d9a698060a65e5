"""Checks a generative model's prepared graphs, then its engines, against the user's own files."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from pipeline.build.build_stage import BuildResult
from pipeline.build.prepared_graph import PreparedGraph
from pipeline.cache import keys
from pipeline.config.precision import QUANTIZED
from pipeline.config.verify import VerifySettings
from pipeline.core.errors import BuildError, VerificationError
from pipeline.core.process import ChildProcess
from pipeline.core.record.generation import INPUT_IDS, GenerationLayout
from pipeline.core.record.stage_result import StageResult, failed
from pipeline.core.record.step import Skip, Step
from pipeline.core.record.verify import MORE_EVIDENCE, UNKNOWN_GRAPHS, CaseFacts, Check, Coverage, Limits, VerifyFacts
from pipeline.job_context import JobContext
from pipeline.runtime.generation import loop
from pipeline.runtime.generation.cpu_runner import CpuStepRunner
from pipeline.runtime.generation.options import GenerationOptions
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.step_runner import DECODER, ENCODER, SAMPLER
from pipeline.verify import verdict
from pipeline.verify.generation import labels
from pipeline.verify.generation import reference as references
from pipeline.verify.generation.comparison import GenerationComparator
from pipeline.verify.generation.source import ReferenceSpec

_SIMULATED = "simulated rounding on onnxruntime's CPU provider"


@dataclass(frozen=True)
class BuiltGenerator:
    """Holds the builds of a generative model's parts."""

    builds: Mapping[str, BuildResult]
    precision: str  # the lossiest arithmetic in them
    cannot_run: Skip | None


@dataclass(frozen=True)
class _GraphCheckSpec:
    comparator: GenerationComparator
    graph_digests: dict[str, str]


@dataclass(frozen=True)
class OnCpu:
    """Generates with the fixed-cache graphs on onnxruntime."""

    runner: CpuStepRunner

    def teacher_force(self, prompts: Sequence[Prompt], continuations: Sequence[Sequence[int]]) -> list[np.ndarray]:
        return loop.teacher_force(self.runner, prompts, continuations)

    def generate(self, prompts: Sequence[Prompt], options: GenerationOptions) -> Sequence[Sequence[int]]:
        return loop.generate(self.runner, prompts, options)


@dataclass(frozen=True)
class _OnGpu:
    """Generates with engines that the TensorRT process has loaded."""

    child: ChildProcess
    plans: dict[str, Path]
    layout: GenerationLayout

    def teacher_force(self, prompts: Sequence[Prompt], continuations: Sequence[Sequence[int]]) -> list[np.ndarray]:
        from pipeline.runtime.generation import remote

        return self.child.call(remote.teacher_force, self.plans, self.layout, prompts, continuations)

    def generate(self, prompts: Sequence[Prompt], options: GenerationOptions) -> Sequence[Sequence[int]]:
        from pipeline.runtime.generation import remote

        return self.child.call(remote.generate, self.plans, self.layout, prompts, options)


def run_verify(
    spec: ReferenceSpec, built: BuiltGenerator, settings: VerifySettings, context: JobContext
) -> StageResult[VerifyFacts]:
    """Returns the verdict on what the graphs generate and, where they can run, on what the engines do."""
    reference = references.get_or_create(spec, context)
    texts = tuple(labels.labels_for(settings.labels, reference.index)) if settings.labels else None
    comparator = GenerationComparator(reference, verdict.tolerance_for(settings, built.precision), texts)
    graphs = {name: build.graph for name, build in built.builds.items() if build.graph}
    graph = _check_graphs(comparator, graphs, context) if graphs else UNKNOWN_GRAPHS
    crash = None
    if skip := built.cannot_run:
        engine = Check("skipped", skip.reason, skip.wants_gpu)
    else:
        try:
            engine = _check_engines(comparator, built, context)
        except BuildError as fault:
            engine, crash = Check("failed", fault.message), fault
            context.child.close()  # a CUDA error can spoil the whole process
    facts = _facts(comparator, graph, engine)
    _note_what_was_compared(comparator, facts, context)
    if error := crash or _mismatch(facts, built.precision):
        return StageResult(failed(error, facts), error=error)
    if skip:
        reason = f"the engine was not checked ({skip.reason})" + ("; the graph check passed" if graphs else "")
        return StageResult(Skip(reason, skip.wants_gpu).step(facts))
    return StageResult(Step("passed", facts))


def _check_graphs(comparator: GenerationComparator, graphs: Mapping[str, PreparedGraph], context: JobContext) -> Check:
    def make(folder: Path) -> Check:
        context.progress("generating with the graphs", 0, None)
        with _simulated(comparator.reference.spec.source.layout, graphs, context) as model:
            return comparator.check(model)

    spec = _GraphCheckSpec(comparator, {name: graph.digest for name, graph in graphs.items()})
    stored = keys.get_or_create(context.store, "generation_checks", spec, Check, make)
    return replace(stored.value, method=_SIMULATED, reused=stored.reused)


@contextlib.contextmanager
def _simulated(layout: GenerationLayout, graphs: Mapping[str, PreparedGraph], context: JobContext) -> Iterator[OnCpu]:
    from pipeline.graph.execution import cpu
    from pipeline.graph.files.normalize import load_normalized
    from pipeline.graph.precision.simulate import simulation

    with contextlib.ExitStack() as stack:
        runs = {
            name: stack.enter_context(cpu.open_model(simulation(load_normalized(graph.readable(context)))))
            for name, graph in graphs.items()
        }
        yield OnCpu(CpuStepRunner(layout, runs[DECODER], runs.get(ENCODER), runs[SAMPLER]))


def _check_engines(comparator: GenerationComparator, built: BuiltGenerator, context: JobContext) -> Check:
    from pipeline.runtime import engine_loading

    plans = {name: build.plan for name, build in built.builds.items() if build.plan}
    with contextlib.ExitStack() as stack:
        for plan in plans.values():
            stack.enter_context(engine_loading.loaded(plan, context))
        paths = {name: plan.path for name, plan in plans.items()}
        with context.gpu_alone():
            context.progress("generating with the engines", 0, None)
            return comparator.check(_OnGpu(context.child, paths, comparator.reference.spec.source.layout))


def _facts(comparator: GenerationComparator, graph: Check, engine: Check) -> VerifyFacts:
    spec, index = comparator.reference.spec, comparator.reference.index
    is_real, checked = spec.data is not None, len(index.samples)
    return VerifyFacts(
        graph=graph,
        engine=engine,
        inputs="real" if is_real else "synthetic",
        cases=tuple(
            CaseFacts(sequence.place, {INPUT_IDS: (1, len(sequence.prompt))}, is_real and sequence.sample is not None)
            for sequence in index.sequences
        ),
        tolerance=Limits(**vars(comparator.tolerance)),
        coverage=Coverage(index.total, checked, index.total - checked, held_out=spec.half == 0) if is_real else None,
        lacks_evidence=", and ".join((engine if engine.outputs else graph).shortfalls) or None,
    )


def _note_what_was_compared(comparator: GenerationComparator, facts: VerifyFacts, context: JobContext) -> None:
    reference = comparator.reference
    if facts.coverage:
        context.note(facts.coverage.describe())
    else:
        kind = reference.index.sequences[0].place.rpartition(" ")[0]
        context.note(
            f"with no verify.data=, the model was checked on {len(reference.index.samples)} {kind}s. Give your own.",
            "warning" if comparator.tolerance.budget else "note",
        )
    if reference.spec.data and (unsupported := reference.spec.data.listing.unsupported_warning()):
        context.warn(unsupported)
    if comparator.labels and comparator.tolerance.max_drop is None:
        context.note("a rise in the word error rate is only reported. Set verify.max_drop to fail on it.")
    if facts.lacks_evidence:
        context.warn(f"this model cannot be exported, because {facts.lacks_evidence}. To export it, {MORE_EVIDENCE}")


def _mismatch(facts: VerifyFacts, precision: str) -> VerificationError | None:
    """Returns the error for the engines' check if that failed, or else for the graphs'."""
    for which, check in (("engines", facts.engine), ("graphs", facts.graph)):
        if check.status != "failed":
            continue
        ways = []
        if wider := "fp16" if precision in QUANTIZED else {"fp16": "tf32", "bf16": "tf32"}.get(precision):
            ways.append(f"set precision={wider}, for the whole model or as model.parts.NAME.precision={wider}")
        if check.limit:
            change = "lower" if check.limit.startswith("min_") else "raise"
            ways.append(f"{change} verify.{check.limit} if this is acceptable")
        return VerificationError(
            f"the {which} do not generate what the source model does: {check.reason}.",
            ", or ".join(ways or ["check that the source model runs on this data"]) + ".",
        )
    return None
