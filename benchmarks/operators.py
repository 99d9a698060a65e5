"""Runs two of ONNX's tests for each operator, beside plain TensorRT: python -m benchmarks.operators

`python -m benchmarks.operators`.

With a GPU, a case counts only if its engine gives the outputs that the test expects. With none, builds are counted.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import queue
import re
import time
from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path

import onnx

from benchmarks import node_tests, node_trials
from benchmarks.node_tests import NodeTest
from benchmarks.node_trials import Attempt
from pipeline.core import files
from pipeline.core.process import ChildProcess, call_once
from pipeline.trt import builder, environment
from pipeline.trt.library import LibrarySpec

_TIME_LIMIT_S = 90


@dataclass(frozen=True)
class Outcome:
    """Records how one test went with the pipeline and with plain TensorRT."""

    name: str
    op: str
    onnxruntime: str
    lowered: bool
    ours: str | None  # why it does not count, or None
    plain: str | None
    ours_wrongly: bool  # the run passed, and its engine does not give the expected outputs
    plain_wrongly: bool  # it built, and does not give them
    seconds: float


def _attempt(child: ChildProcess, function: Callable[..., Attempt], *arguments: object) -> Attempt:
    try:
        return child.call(function, *arguments, timeout_s=_TIME_LIMIT_S)
    except Exception as error:  # whatever stops one case is that case's result
        return Attempt(None, str(error))


def _mismatch(child: ChildProcess, test: NodeTest, plan: Path | None) -> str | None:
    try:
        return child.call(node_trials.engine_mismatch, test, plan, timeout_s=_TIME_LIMIT_S) if plan else None
    except Exception as error:
        child.close()  # a CUDA error outlives the call that caused it
        return f"the engine does not run: {error}"


def _try(test: NodeTest, child: ChildProcess, target: LibrarySpec, folder: Path) -> Outcome:
    started, has_gpu = time.perf_counter(), target.device is not None
    folder.mkdir(parents=True)
    attempt = _attempt(child, node_trials.through_pipeline, test, folder)
    mismatch = _mismatch(child, test, attempt.plan) if has_gpu else None
    plain = _attempt(child, node_trials.plain_build, test, target, folder / "plain.plan")
    plain_wrong = _mismatch(child, test, plain.plan) if has_gpu else None
    return Outcome(
        name=test.name,
        op=test.op,
        onnxruntime=node_trials.on_onnxruntime(test),
        lowered=attempt.lowered,
        ours="; ".join(filter(None, [attempt.cause, mismatch])) or None,
        plain=plain.cause or plain_wrong,
        ours_wrongly=attempt.passed_verification and bool(mismatch),
        plain_wrongly=bool(plain_wrong),
        seconds=round(time.perf_counter() - started, 1),
    )


def _try_all(tests: list[NodeTest], target: LibrarySpec, jobs: int) -> list[Outcome]:
    idle: queue.SimpleQueue[ChildProcess] = queue.SimpleQueue()

    def one(test: NodeTest) -> Outcome:
        child = idle.get()
        try:
            outcome = _try(test, child, target, scratch / test.name)
        finally:
            idle.put(child)
        if outcome.ours:
            print(f"{test.name}: {' '.join(outcome.ours.split())[:170]}", flush=True)
        return outcome

    with files.scratch_folder() as scratch, contextlib.ExitStack() as stack, futures.ThreadPoolExecutor(jobs) as pool:
        for _ in range(jobs):
            idle.put(stack.enter_context(contextlib.closing(ChildProcess("trial"))))
        return list(pool.map(one, tests))


def _totals(outcomes: list[Outcome], *, has_gpu: bool) -> dict[str, int]:
    verb = "match" if has_gpu else "build"
    totals = {
        "cases": len(outcomes),
        f"ours_{verb}": sum(outcome.ours is None for outcome in outcomes),
        f"plain_{verb}": sum(outcome.plain is None for outcome in outcomes),
        "only_plain": sum(outcome.plain is None and outcome.ours is not None for outcome in outcomes),
    }
    wrong = {
        "ours_pass_wrongly": sum(outcome.ours_wrongly for outcome in outcomes),
        "plain_build_wrongly": sum(outcome.plain_wrongly for outcome in outcomes),
    }
    return totals | wrong if has_gpu else totals


def main() -> None:
    """Tries the chosen tests, and writes and prints the totals."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the operators to try")
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1)
    parser.add_argument("--out", type=Path, default=Path("outputs") / "benchmark-operators")
    arguments, started = parser.parse_args(), time.perf_counter()
    os.environ["OMP_NUM_THREADS"] = "1"
    host = environment.find_host(
        "auto", None, lambda backend, gpu: call_once("TensorRT", builder.probe, LibrarySpec(backend.name, gpu.index))
    )
    tests = [test for test in node_tests.collect(2) if re.search(arguments.only, test.op)]
    outcomes = _try_all(tests, LibrarySpec(host.backend.name, host.gpu.index if host.gpu else None), arguments.jobs)
    groups = {"all": outcomes} | {
        f"onnxruntime {fate}": [outcome for outcome in outcomes if outcome.onnxruntime == fate]
        for fate in ("matches", "differs", "refuses")
    }
    summary = {
        "counts": "engines whose outputs match" if host.gpu else "builds only: no engine ran, for want of a GPU",
        "onnx": onnx.__version__,
        "seconds": round(time.perf_counter() - started),
        **{name: _totals(group, has_gpu=host.gpu is not None) for name, group in groups.items()},
    }
    files.write_json(
        arguments.out / "results.json", {"format": 1, "environment": host.describe(), **summary, "cases": outcomes}
    )
    print(*(f"{name}: {value}" for name, value in summary.items()), sep="\n")


if __name__ == "__main__":
    main()
