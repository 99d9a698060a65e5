"""Computes the source model's outputs on onnxruntime, which every check compares against.

Jobs share them through the store.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.cache import keys
from pipeline.core.signature import shapes
from pipeline.data.input_cases import Case
from pipeline.data.label_orders import class_names
from pipeline.graph.execution.synthetic import Arrays
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs, pre_post_processing
from pipeline.sources.samples import Samples
from pipeline.trt.environment import package_version
from pipeline.verify import reference_checks
from pipeline.verify.metrics.output_origins import OutputOrigin, find_output_origins


@dataclass(frozen=True)
class ReferenceSpec:
    """Holds what decides the reference outputs, and so their key in the store."""

    samples: Samples
    onnxruntime: str | None


@dataclass(frozen=True)
class ReferenceFindings:
    """Holds what the source model shows of its task, and of how much a match with its outputs proves."""

    endings: dict[str, OutputOrigin]
    weak: tuple[str, ...]
    batch_problems: tuple[str, ...]
    class_names: tuple[tuple[int, str], ...] = ()  # by class number, from the file's metadata
    batch_first: tuple[str, ...] | None = None  # as in reference_checks.BatchCheck


@dataclass(frozen=True)
class Reference:
    """Holds the cases, and refers to the source model's stored outputs for them."""

    spec: ReferenceSpec
    cases: list[Case] = field(compare=False)
    feeds: list[Arrays] = field(compare=False)  # as the prepared graph and the engine take them
    folder: Path = field(compare=False)
    findings: ReferenceFindings = field(compare=False)

    @property
    def outputs(self) -> list[str]:
        """Returns the names of the outputs that an engine must give."""
        return list(self.spec.samples.source.framing.outputs) or _outputs(self.spec.samples)

    def expected(self, case: int) -> Arrays:
        """Returns the outputs that an engine should give for one case, after any postprocessing."""
        names = enumerate(_outputs(self.spec.samples))
        source_outputs = {name: np.load(self.folder / f"{case}-{index}.npy") for index, name in names}
        return pre_post_processing.finished(self.spec.samples.source, source_outputs, self.cases[case].feeds)


def _outputs(samples: Samples) -> list[str]:
    return list(samples.source.outputs) or [tensor.name for tensor in samples.source.info.outputs]


def get_or_create(samples: Samples, context: JobContext) -> Reference:
    """Returns the reference for these samples, from the store or by running the source model."""
    spec = ReferenceSpec(samples, package_version("onnxruntime"))
    pairs = [pixel_inputs.paired_feeds(samples.source, case.feeds, case.frames) for case in samples.cases]
    cases = [dataclasses.replace(case, feeds=pair[0]) for case, pair in zip(samples.cases, pairs, strict=True)]
    stored = keys.get_or_create(
        context.store, "references", spec, ReferenceFindings, lambda folder: _run(samples, cases, folder, context)
    )
    return Reference(spec, cases, [pair[1] for pair in pairs], stored.entry.folder, stored.value)


def _run(samples: Samples, cases: list[Case], folder: Path, context: JobContext) -> ReferenceFindings:
    from pipeline.graph.execution import cpu
    from pipeline.graph.partition import decisions
    from pipeline.sources.source_runner import open_source

    sized_by_data = functools.cache(lambda: decisions.sized_by_data(samples.source.file.copy()))
    inputs, outputs = samples.source.info.inputs, []
    with open_source(samples.source, context) as run:
        for number, case in enumerate(cases):
            context.progress("running the reference", number, len(cases))
            outputs.append(run(case.feeds))
            for index, name in enumerate(_outputs(samples)):
                np.save(folder / f"{number}-{index}.npy", outputs[-1][name], allow_pickle=False)
        batch = reference_checks.BatchCheck()
        # A sample gets the same fixed noise alone as in its batch only if the batch is the first axis.
        noise_differs = samples.source.info.draws_noise and any(shapes.batch_axes(inputs).values())
        # The model may take no batch of one, and the profile need not include it.
        with contextlib.suppress(cpu.CannotRunError):
            if not (samples.are_recorded or noise_differs):
                batch = reference_checks.check_batch(inputs, cases, outputs, run, sized_by_data)
    model = samples.source.file.copy()
    origins = find_output_origins(model, _outputs(samples))
    weak = (
        *(() if samples.are_recorded else reference_checks.weak_outputs(inputs, cases, outputs)),
        *pre_post_processing.doubts(samples.source, cases, outputs),
    )
    return ReferenceFindings(
        origins, weak, batch.problems, tuple(class_names(model.metadata_props).items()), batch.batch_first
    )
