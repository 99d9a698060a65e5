"""Runs variants of a graph that failed verification: as real engines if its engine failed, and else simulated."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from pipeline.build import conversion, engine_cache
from pipeline.build.build_stage import BuildResult
from pipeline.build.graph_spec import GraphSpec
from pipeline.config.precision import CALIBRATED
from pipeline.config.settings import Settings
from pipeline.core.trials import TrialLimit
from pipeline.graph.edit import DT, expose
from pipeline.graph.execution import cpu
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.files.normalize import load_normalized
from pipeline.graph.noise import with_fixed_noise
from pipeline.graph.precision.retype import retype
from pipeline.runtime import remote
from pipeline.verify.evaluation import Attempt
from pipeline.verify.metrics.tensor_errors import Tolerance, compare
from pipeline.verify.repair import locate
from pipeline.verify.verdict import ByProfile, Comparator, simulated

Execution = contextlib.AbstractContextManager[Callable[[Arrays], ByProfile]]
_MARGIN = 0.8  # the share of each limit that a repair may use


def convert(attempt: Attempt, built: BuildResult, settings: Settings) -> ir.Model:
    """Returns the graph that a build would give TensorRT with other settings of precision, without storing it.

    It keeps the calibration of the earlier build, and avoids the same faults.
    """
    assert built.graph
    ranges = built.ranges if settings.precision in CALIBRATED else None
    earlier = built.graph.spec
    spec = GraphSpec.of(
        attempt.component, settings, ranges, earlier.faults, earlier.int4.data if earlier.int4 else None
    )
    return conversion.convert(spec, attempt.context.quiet())[0]


class TrialRunner:
    """Runs the quick trials of one search, which store nothing. Those who call it count them against `limit`.

    The settings that a search ends with still go through `evaluate`.
    """

    def __init__(
        self, attempt: Attempt, built: BuildResult, comparator: Comparator, limit: TrialLimit, *, on_gpu: bool
    ) -> None:
        """Takes the build that failed. With `on_gpu` its engine must still be loaded; without, trials are simulated."""
        assert built.engine_spec
        self._attempt, self._built, self._engine_spec = attempt, built, built.engine_spec
        self.settings, self.graph, self.context = attempt.settings, built.engine_spec.graph, attempt.context.quiet()
        self.comparator, self.limit, self.on_gpu = comparator, limit, on_gpu
        self.base = attempt.rewritten_model.model()
        plan = built.plan if on_gpu else None
        self._kernels = self.context.child.call(remote.runtime_cache, plan.path)[0] if plan else None

    def passes(self, settings: Settings, comparator: Comparator | None = None) -> bool:
        """Says whether these settings pass the checks that a run would make. What fails simulated is not built."""
        comparator, model = comparator or self.comparator, convert(self._attempt, self._built, settings)
        return _passes(comparator, simulated(model)) and (
            not self.on_gpu or _passes(comparator, self._as_engine(model))
        )

    def passes_simulated(self, settings: Settings) -> bool:
        """Says whether these settings pass with their rounding simulated on the CPU."""
        return _passes(self.comparator, simulated(convert(self._attempt, self._built, settings)))

    def first_divergence(self, case: int) -> locate.ErrorOnset | None:
        """Finds where the inner tensors of this case first exceed the limits. None if the trials run out."""
        exact, failing, reference = self.base.clone(), load_normalized(self.graph.path), self.comparator.reference
        retype(exact, lambda node: DT.FLOAT, io=DT.FLOAT, keep_casts=True)
        execute = self._as_engine if self.on_gpu else simulated

        def measure(names: list[str]) -> dict[str, float]:
            self.context.progress("looking for the first node that diverges", 0, None)
            with cpu.open_model(expose(exact, names)) as run_exact, execute(expose(failing, names)) as run:
                expected, by_profile = run_exact(reference.cases[case].feeds), run(reference.feeds[case])
            tolerance = self.comparator.tolerance
            return {
                name: max(_share_of_limit(expected[name], actual[name], tolerance) for actual in by_profile.values())
                for name in names
            }

        onset = locate.first_divergence(exact, failing, measure, self.limit, fuses=self.on_gpu)
        if onset is None:
            return None
        node = next((node for node in self.base.graph if node.name == onset.node.name), self.base.graph[-1])
        return dataclasses.replace(onset, node=node)

    @contextlib.contextmanager
    def _as_engine(self, model: ir.Model) -> Iterator[Callable[[Arrays], ByProfile]]:
        """Builds and loads a trial engine. Trials share most kernels, so each takes the last one's runtime cache."""
        context, call = self.context, self.context.child.call
        with engine_cache.trial(self._engine_spec, with_fixed_noise(model), context) as plan, context.gpu_alone():
            call(remote.load, context.target(gpu=True), plan, self._kernels)
            yield lambda feeds: call(remote.run, plan, feeds)
            self._kernels = call(remote.runtime_cache, plan)[0]
            call(remote.unload, plan)


def _passes(comparator: Comparator, execution: Execution) -> bool:
    with execution as run:
        return comparator.check(map(run, comparator.reference.feeds), stop_early=True).status == "passed"


def with_margin(comparator: Comparator) -> Comparator:
    """Tightens a comparator's limits. A repair that only just passes would fail on other samples or other kernels."""
    limits = comparator.tolerance
    tighter = dataclasses.replace(
        limits,
        max_error=limits.max_error * _MARGIN,
        rms_error=limits.rms_error * _MARGIN,
        min_agreement=limits.min_agreement and 1 - (1 - limits.min_agreement) * _MARGIN,
        min_psnr_db=limits.min_psnr_db - 20 * math.log10(_MARGIN),
        max_drop=limits.max_drop and limits.max_drop * _MARGIN,
    )
    return dataclasses.replace(comparator, tolerance=tighter)


def _share_of_limit(expected: np.ndarray, actual: np.ndarray, tolerance: Tolerance) -> float:
    """Gives a tensor's error as a share of its limit, so above 1 it fails."""
    if expected.shape == actual.shape:  # inside a graph an infinity can be meant, as in an attention mask
        finite = np.isfinite(expected)
        expected, actual = np.where(finite, expected, 0), np.where(finite, actual, 0)
    result = compare("", expected, actual, tolerance)
    if result.max_error is None or result.rms_error is None or not (tolerance.max_error and tolerance.rms_error):
        return math.inf if result.problem else 0.0
    share = max(result.max_error / tolerance.max_error, result.rms_error / tolerance.rms_error)
    return max(share, math.nextafter(1, 2)) if result.problem else min(share, 1.0)
