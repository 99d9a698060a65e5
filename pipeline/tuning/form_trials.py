"""Builds each form of a layer as a tiny engine, and has a worker time it against the plain layer."""

from __future__ import annotations

import dataclasses
import itertools
import logging
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import onnx_ir as ir

from pipeline.build import tensorrt_build
from pipeline.core.errors import GraphRefusedError, PipelineError, UnbuildableError
from pipeline.core.process import ChildCrashedError, ChildProcess
from pipeline.graph import lowering
from pipeline.graph.edit import DT
from pipeline.graph.files import load
from pipeline.graph.files.normalize import at_opset
from pipeline.graph.forms.catalog import FormCatalog
from pipeline.graph.precision import hazards, mixed
from pipeline.runtime.statistics import paired_speedup
from pipeline.sources.known_faults import FaultPolicy, refuse_remaining
from pipeline.tuning import tiny_engines
from pipeline.tuning.candidates import Candidate
from pipeline.tuning.layer_times import with_origins
from pipeline.tuning.sites import SiteGroup
from pipeline.tuning.tiny_engines import TinyEngine
from pipeline.tuning.workers import WorkerPool
from pipeline.verify.evaluation import Attempt
from pipeline.verify.metrics.tensor_errors import TOLERANCES

log = logging.getLogger(__name__)

_LOW_TYPES = {"fp16": DT.FLOAT16, "bf16": DT.BFLOAT16}
_BF16_OPSET = 22  # the first in which Conv takes bfloat16


class NotWantedError(Exception):
    """A form was not timed, because an earlier one left too little to gain."""


class NoPlainSiteError(UnbuildableError):
    """A form was not timed, because the plain site has no tiny engine to compare it with."""


@dataclasses.dataclass(frozen=True)
class PlainSite:
    """Holds a group of sites, and the tiny engine of its plain form once a worker has compiled that."""

    group: SiteGroup
    engine: Future[TinyEngine]

    def compiled(self) -> TinyEngine:
        """Waits for the engine, and returns it."""
        try:
            return self.engine.result()
        except PipelineError as error:
            raise NoPlainSiteError(f"the plain layer failed on its own: {error.message}") from error


class FormTrials:
    """Queues the tiny engines of one model's sites. Their files go in a scratch folder, and not in the store."""

    def __init__(self, attempt: Attempt, base: Candidate, catalog: FormCatalog, pool: WorkerPool, folder: Path) -> None:
        self._context, self._catalog, self._pool, self._folder = attempt.context.quiet(), catalog, pool, folder
        assert base.built.engine_spec
        self._spec = dataclasses.replace(base.built.engine_spec, profiles=(), strict=False)
        self._kept_fp32 = {kept.node for kept in self._spec.graph.conversion.kept_fp32 or ()}
        self._faults = FaultPolicy.of(self._context.host.backend, base.settings.lowering, base.settings.precision)
        self._numbers, self._catalog_lock = itertools.count(), threading.Lock()
        self._model_kernels = folder / "model.kernels"  # a layer's neighbours are often among them
        if base.kernels:
            self._model_kernels.write_bytes(base.kernels)

    def start_plain(self, group: SiteGroup, deadline: float) -> PlainSite:
        """Queues a group's first site as it is, which its forms are compared with."""

        def work(worker: ChildProcess) -> TinyEngine:
            engine = self._build(group, None, worker)
            worker.call(tiny_engines.compile_kernels, self._context.target(gpu=True), engine, self._model_kernels)
            return engine

        return PlainSite(group, self._pool.submit(work, deadline))

    def start_form(
        self, plain: PlainSite, form: str, still_wanted: Callable[[], bool], deadline: float
    ) -> Future[float | None]:
        """Queues a form. Its result is the milliseconds saved, or None if TensorRT gets it wrong or refuses it."""

        def work(worker: ChildProcess) -> float | None:
            if not still_wanted():
                raise NotWantedError
            if plain.engine.done():
                plain.compiled()  # no form is built if that failed
            try:
                return self._time_form(plain, form, worker)
            except (UnbuildableError, GraphRefusedError, ChildCrashedError) as error:
                plain.compiled()  # if that failed too, nothing is known about the form
                log.info("The form %s failed: %s", plain.group.sites[0].entry(form), error.message)
                return None

        return self._pool.submit(work, deadline)

    def _time_form(self, plain: PlainSite, form: str, worker: ChildProcess) -> float | None:
        started, target = time.monotonic(), self._context.target(gpu=True)
        site, precision = plain.group.sites[0], plain.group.precision
        engine = self._build(plain.group, form, worker)
        built_at = time.monotonic()
        timing = worker.call(tiny_engines.time_form, target, self._context.host.gpu, plain.compiled(), engine)
        engine.plan.unlink()
        plain_ms, form_ms = statistics.median(timing.plain_ms), statistics.median(timing.form_ms)
        log.info(
            "The form %s takes %.4f ms against %.4f, with errors of %.2g (largest) and %.2g (RMS). It took %.1f s to "
            "build and %.1f s to compile and time.",
            *(site.entry(form), form_ms, plain_ms, timing.max_error, timing.rms_error),
            *(built_at - started, time.monotonic() - built_at),
        )
        # Both engines round, and one layer's error is to be far below what the whole model is allowed.
        tolerance = TOLERANCES[precision]
        if timing.max_error > tolerance.max_error or timing.rms_error > tolerance.rms_error:
            return None
        differs = (
            paired_speedup(timing.plain_ms, timing.form_ms)[1] or paired_speedup(timing.form_ms, timing.plain_ms)[1]
        )
        return plain_ms - form_ms if differs else 0.0

    def _build(self, group: SiteGroup, form: str | None, worker: ChildProcess) -> TinyEngine:
        with self._catalog_lock:
            model = self._catalog.tiny_model(group.sites[0], form)
            graph = self._folder / f"{next(self._numbers)}.onnx"
        load.save(self._converted(model, group.precision), graph)
        engine = TinyEngine(graph.with_suffix(".plan"), graph.with_suffix(".kernels"))
        in_worker = dataclasses.replace(self._context, child=worker, progress=lambda *update: None)
        tensorrt_build.build(self._spec.request(graph, engine.plan), in_worker)
        graph.unlink()
        return engine

    def _converted(self, model: ir.Model, precision: str) -> ir.Model:
        """Gives a tiny model the types that its nodes have in the whole model, and the safe forms of known faults."""
        if low := _LOW_TYPES.get(precision):
            model = at_opset(model, _BF16_OPSET, "precision=bf16") if precision == "bf16" else model
            kept = (node for node in model.graph if not self._kept_fp32.isdisjoint(with_origins([str(node.name)])))
            mixed.narrow(model, low, hazards.marked(model) | dict.fromkeys(kept, "as in the whole model"), io=low)
        outcome = lowering.avoid_faults(model, self._faults.possible_faults(), [{}])
        refuse_remaining(outcome.remaining)
        return outcome.model
