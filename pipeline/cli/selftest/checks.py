"""Runs the checks of the self-test in order."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pipeline
from pipeline.cli.selftest import caches, models
from pipeline.cli.selftest.commands import CommandError, CommandRunner
from pipeline.cli.selftest.report import (
    FORMAT,
    MachineSummary,
    SelfTestCheck,
    SelfTestOutcome,
    SelfTestReport,
    anonymous,
)
from pipeline.core import files
from pipeline.core.record.run import Environment, RunRecord
from pipeline.core.record.step import Step
from pipeline.trt import capabilities, environment

_RUNS = {
    "every stage": ("model.onnx=conv.onnx",),
    "fp16, dynamic shapes": caches.MODEL,
    "shape tensor": ("model.onnx=expand.onnx", "model.profiles=[{size:{min:[1,8],opt:[4,8],max:[16,8]}}]"),
    "int8": ("model.onnx=products.onnx", "precision=int8", "calibration.data=calibration.npy"),
}


def run(
    backend: str, bundle: Path | None, save_bundle: Path | None, show: Callable[[SelfTestCheck], None]
) -> SelfTestReport:
    """Runs every check, shows each as it ends, and returns the report.

    `bundle` is another host's, and `save_bundle` is where to leave this host's for another.
    """
    checks: list[SelfTestCheck] = []
    hosts: list[Environment] = []
    with files.scratch_folder() as folder:
        models.write(folder)
        commands = CommandRunner(folder, backend)

        def check(name: str, step: Callable[..., SelfTestOutcome], *arguments: object) -> None:
            started = time.perf_counter()
            try:
                outcome = step(*arguments)
            except CommandError as error:
                outcome = SelfTestOutcome("failed", str(error))
            detail = anonymous(outcome.detail, folder, *([bundle] if bundle else []))
            checks.append(SelfTestCheck(outcome.status, detail, name, round(time.perf_counter() - started, 1)))
            show(checks[-1])

        def stages(*overrides: str) -> SelfTestOutcome:
            record = commands.run(*overrides)
            hosts.append(record.environment)
            return _outcome_of(record)

        def use_bundle(path: Path, store: str) -> SelfTestOutcome:
            if not hosts or not hosts[0].backend:
                return SelfTestOutcome("skipped", "there is no TensorRT to use")
            can = capabilities.of(hosts[0].backend)
            if hosts[0].no_gpu and not can.builds_without_gpu:
                return SelfTestOutcome("skipped", hosts[0].no_gpu)
            if not path.exists():
                commands.call("cache", "export", str(path))
            return caches.use(commands, can, path, store)

        for name, overrides in _RUNS.items():
            check(name, stages, *overrides)
        check("cache round trip", use_bundle, local_bundle := folder / "own.zip", "own")
        if bundle:
            check("the other host's cache", use_bundle, bundle, "other")
        if save_bundle and local_bundle.exists():
            with files.replacing(save_bundle) as temporary:
                shutil.copyfile(local_bundle, temporary)
    machine = MachineSummary.of(hosts[0] if hosts else environment.describe_machine())
    return SelfTestReport(FORMAT, pipeline.__version__, machine, tuple(checks))


def _outcome_of(run: RunRecord) -> SelfTestOutcome:
    steps: dict[str, Step[Any]] = {
        "parse": run.parse,
        "build": run.build,
        "verify": run.verify,
        "benchmark": run.benchmark,
    }
    passed = ", ".join(name for name, step in steps.items() if step.status == "passed") or "nothing"
    if run.error:
        return SelfTestOutcome("failed", f"{passed} passed, and then: {run.error.message}")
    checked = run.verify.facts
    assert checked
    if run.status == "passed":
        return SelfTestOutcome(
            "passed", f"{passed} passed; the engine's largest error is {checked.engine.max_error:.2g}"
        )
    graph = " and the graph's check" if checked.graph.status == "passed" else ""
    return SelfTestOutcome("incomplete", f"{passed}{graph} passed; {run.benchmark.reason}")
