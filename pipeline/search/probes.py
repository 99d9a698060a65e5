"""Runs variants of a graph that failed verification: as real engines if its engine failed, and else simulated."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from pipeline.artifacts import conversion, engine
from pipeline.artifacts.context import Context
from pipeline.artifacts.engine import EngineSpec, Plan
from pipeline.artifacts.graph_spec import GraphSpec
from pipeline.artifacts.verdict import ByProfile, Judge, simulated
from pipeline.checks import locate
from pipeline.checks.compare import Tolerance, compare_all
from pipeline.core.trials import TrialLimit
from pipeline.graph import cpu
from pipeline.graph.edit import DT
from pipeline.graph.interface import expose
from pipeline.graph.normalize import load_normalized
from pipeline.graph.precision.retype import retype
from pipeline.graph.synthetic import Arrays
from pipeline.trt import remote


class Probes:
    def __init__(self, order: EngineSpec, judge: Judge, plan: Plan | None, budget_s: float, context: Context) -> None:
        """`plan` is the engine that failed, still loaded."""
        self.order, self.judge, self.context, self.deadline = order, judge, context.quiet(), time.monotonic() + budget_s
        self.limit = TrialLimit(48, budget_s)
        self.base = order.graph.spec.base.model()
        self._on_gpu = plan is not None
        self._kernels = context.child.call(remote.runtime_cache, plan.path)[0] if plan else None

    @property
    def out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def passes(self, spec: GraphSpec) -> bool:
        with self.execute(conversion.convert(spec, self.context)[0]) as run:
            return self.judge.check(map(run, self.judge.reference.feeds), stop_early=True).status == "passed"

    def first_divergence(self, case: int) -> ir.Node | None:
        exact, failing, reference = self.base.clone(), load_normalized(self.order.graph.path), self.judge.reference
        retype(exact, lambda node: DT.FLOAT, io=DT.FLOAT, keep_casts=True)

        def agree(names: list[str]) -> bool:
            self.context.progress("looking for the first node that diverges", 0, None)
            with cpu.open_model(expose(exact, names)) as wanted, self.execute(expose(failing, names)) as got:
                expected, by_profile = wanted(reference.cases[case].feeds), got(reference.feeds[case])
            return all(_match_where_finite(expected, actual, self.judge.tolerance) for actual in by_profile.values())

        if (culprit := locate.first_divergence(exact, failing, agree, self.deadline)) is None:
            return None
        return next((node for node in self.base.graph if node.name == culprit.name), self.base.graph[-1])

    def execute(self, model: ir.Model) -> contextlib.AbstractContextManager[Callable[[Arrays], ByProfile]]:
        return self._as_engine(model) if self._on_gpu else simulated(model)

    @contextlib.contextmanager
    def _as_engine(self, model: ir.Model) -> Iterator[Callable[[Arrays], ByProfile]]:
        """Trials have most kernels in common, so each takes the runtime cache that the one before it left."""
        context, call = self.context, self.context.child.call
        with engine.trial(self.order, model, context) as plan, context.gpu_alone():
            call(remote.load, context.target(gpu=True), plan, self._kernels)
            yield lambda feeds: call(remote.run, plan, feeds)
            self._kernels = call(remote.runtime_cache, plan)[0]
            call(remote.unload, plan)


def _match_where_finite(expected: Arrays, actual: Arrays, tolerance: Tolerance) -> bool:
    """Inside a graph an infinity can be meant, as in an attention mask."""

    def masked(arrays: Arrays) -> Arrays:
        return {
            name: np.where(np.isfinite(expected[name]), array, 0) if array.shape == expected[name].shape else array
            for name, array in arrays.items()
        }

    return not any(item.problem for item in compare_all(masked(expected), masked(actual), tolerance))
