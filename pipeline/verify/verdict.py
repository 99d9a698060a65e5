"""Decides whether a graph's or an engine's outputs match the reference.

Importing this loads numpy.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from pipeline.build.prepared_graph import PreparedGraph
from pipeline.cache import keys
from pipeline.config.verify import VerifySettings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.file_changes import FileChangeGuard
from pipeline.core.record.verify import Check
from pipeline.graph.execution.synthetic import Arrays
from pipeline.job_context import JobContext
from pipeline.verify.ground_truth import labels
from pipeline.verify.ground_truth.label_matching import ground_truth
from pipeline.verify.ground_truth.scorers import Scorer, UserMetric
from pipeline.verify.metrics import describe
from pipeline.verify.metrics.base import Metric
from pipeline.verify.metrics.postprocessed import measure_for
from pipeline.verify.metrics.tensor_errors import TOLERANCES, Tolerance
from pipeline.verify.reference import Reference
from pipeline.verify.verdict_rules import ByProfile, VerdictRules, choose_metrics

if TYPE_CHECKING:
    import onnx_ir as ir

Simulation = contextlib.AbstractContextManager[Callable[[Arrays], ByProfile]]
_LIMITS = ("max_error", "rms_error", "min_agreement", "min_psnr_db", "max_drop")


def tolerance_for(settings: VerifySettings, precision: str) -> Tolerance:
    """Returns the precision's limits, with those that the user set in their place. Raising one raises no other."""
    chosen = {name: value for name in _LIMITS if (value := getattr(settings, name)) is not None}
    tolerance = TOLERANCES[precision]
    if tolerance.budget and settings.max_drop is not None:
        # The user's measure is the budget for what it scores: labels score answers, and a metric sees every output.
        tolerance = dataclasses.replace(tolerance, min_agreement=None)
        if settings.metric:
            tolerance = dataclasses.replace(tolerance, min_psnr_db=0.0, min_cosine=-1.0)
    return dataclasses.replace(tolerance, **chosen, asked=tuple(chosen))


@dataclass(frozen=True)
class LabelsFile:
    """Identifies the file or folder of ground truth by its digest."""

    digest: str
    path: Path = field(compare=False)
    change_guard: FileChangeGuard = field(compare=False)

    @staticmethod
    def at(path: Path, data: Path) -> LabelsFile:
        """Returns the labels at this path, for the data at `data`."""

        def digest() -> str:
            """Returns the file's digest, or for folders that of their names and of where the data is among them."""
            if path.is_dir():
                return files.fingerprint([labels.class_folders(path), data.parts[len(path.parts) :]])
            return files.sha256_of(path)

        guard = FileChangeGuard(path, [path], digest)
        return LabelsFile(guard.digest, path, guard)


@dataclass(frozen=True)
class TaskConfig:
    """Holds what the user declared about the model's task."""

    task: str | dict[str, str] | None = None
    labels: LabelsFile | None = None
    metric: str | None = None

    @staticmethod
    def of(settings: VerifySettings) -> TaskConfig:
        """Reads the task, the labels and the metric from the settings."""
        labels_file = LabelsFile.at(settings.labels, settings.inputs) if settings.labels and settings.inputs else None
        return TaskConfig(settings.task, labels_file, settings.metric)


@dataclass(frozen=True)
class Comparator:
    """Compares outputs with the reference, and holds everything else that decides a verdict."""

    reference: Reference
    tolerance: Tolerance
    purpose: TaskConfig = field(default_factory=TaskConfig)

    @functools.cached_property
    def rules(self) -> VerdictRules:
        """Returns the metrics, limits and scorers for this model's outputs."""
        reference, purpose = self.reference, self.purpose
        asked = (*self.tolerance.asked, "labels") if purpose.labels and not purpose.metric else self.tolerance.asked
        source = reference.spec.samples.source
        metrics = choose_metrics(
            reference.cases,
            self._expected(),
            reference.findings.endings,
            purpose.task,
            asked=asked,
            known=measure_for(source.framing, purpose.task),
            processor_folder=source.processor.folder if source.processor else None,
        )
        truth, scorer = self._ground_truth(purpose.labels.path, metrics) if purpose.labels else (None, None)
        user_metric = UserMetric.load(purpose.metric, truth) if purpose.metric else None
        return VerdictRules(metrics, self.tolerance, tuple(filter(None, (scorer, user_metric))))

    def check(self, results: Iterable[ByProfile], *, stop_early: bool = False) -> Check:
        """Compares the results of each case in turn."""
        return self.rules.check(self.reference.cases, self._expected(), results, stop_early=stop_early)

    def _expected(self) -> Iterator[Arrays]:
        return map(self.reference.expected, range(len(self.reference.cases)))

    def _ground_truth(self, path: Path, metrics: tuple[Metric, ...]) -> tuple[labels.Truth, Scorer | None]:
        truth, scorer = ground_truth(path, self.reference, metrics)
        if scorer is None and not self.purpose.metric:
            tasks = describe((metric.task, name) for metric in metrics for name in metric.outputs)
            raise InputError(
                f"verify.labels='{path}' cannot apply to a model that is judged as {tasks}.",
                "give class folders for classes, a .npy for classes, tokens or masks, or COCO JSON for detections.",
            )
        return truth, scorer


@contextlib.contextmanager
def simulated(model: ir.Model) -> Iterator[Callable[[Arrays], ByProfile]]:
    """Runs a graph with its rounding, as if it were an engine of one profile."""
    from pipeline.graph.execution import cpu
    from pipeline.graph.precision.simulate import simulation

    with cpu.open_model(simulation(model)) as run:
        yield lambda feeds: {0: run(feeds)}


@dataclass(frozen=True)
class GraphCheckSpec:
    """Holds what decides the check of a graph, and so its key in the store."""

    comparator: Comparator
    graph: PreparedGraph


def check_graph(spec: GraphCheckSpec, context: JobContext) -> Check:
    """Checks a prepared graph against the reference on the CPU, or returns the stored result."""

    def open_graph() -> Simulation:
        from pipeline.graph.files.normalize import load_normalized

        return simulated(load_normalized(spec.graph.readable(context)))

    return check_simulation(spec, spec.comparator, spec.graph.digest, open_graph, context)


def check_simulation(
    spec: object, comparator: Comparator, digest: str, open_graphs: Callable[[], Simulation], context: JobContext
) -> Check:
    """Checks what `open_graphs` runs against the reference, unless the store has the result for this spec."""

    def make(folder: Path | None = None) -> Check:
        from pipeline.verify import pictures

        context.progress("checking the graph", 0, None)
        with open_graphs() as execute:
            outputs = pictures.RememberedOutputs(execute, comparator.reference.feeds)
            check = comparator.check(outputs)
            pictures.draw(comparator, digest, check, outputs.of_case, context)
        return check

    method = "simulated rounding on onnxruntime's CPU provider"
    if comparator.purpose.metric:  # no key can cover what the user's code imports or reads
        return msgspec.structs.replace(make(), method=method, reused=False)
    stored = keys.get_or_create(context.store, "checks", spec, Check, make)
    return msgspec.structs.replace(stored.value, method=method, reused=stored.reused)
