"""Times tuned fp16 engines beside plain ones and beside torch.compile, on a GPU: python -m benchmarks.tuning

The ratio to the plain build is that of the tuner's last race, in which the two take turns in one process. Models are
exported, tuned and compiled side by side, and only their timings take turns, so a search takes longer than it would
alone. The run folders hold the trials and the profiles. The architectures need torch, torchvision, timm and
transformers.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks import architectures, harness, torch_compiled
from benchmarks.harness import Row
from pipeline.cache import winners
from pipeline.core import files, system
from pipeline.core.overrides import override
from pipeline.core.process import ChildProcess
from pipeline.sources import builtin_models

_SETS = {"slow": architectures.SLOW_LAYERS, "held-out": architectures.HELD_OUT, "common": architectures.COMMON}
_SETTINGS = (
    "precision=fp16",
    "tune=true",
    "require_gpu=true",
    "benchmark.warmup_ms=20",
    "benchmark.duration_s=0.1",
    "benchmark.transfers=false",
    "benchmark.batch_curve=false",
)
_TARGET_S = 90
_KNOWN_TARGET_S = 10
_LAYERS_SHOWN = 5


@dataclass(frozen=True)
class _Tuned:
    """Holds the records of one model's search, and of a second one that had only the first one's winners."""

    record: dict[str, Any]
    again: dict[str, Any] | None

    @property
    def ms(self) -> float:
        return float(self.record["stages"]["benchmark"]["compute_ms"]["median"])


class _TorchProcesses:
    """Runs calls in a few lasting processes, since importing torch and its model libraries takes many seconds."""

    def __init__(self, count: int) -> None:
        self._children = [ChildProcess("PyTorch") for _ in range(count)]
        self._idle, self._threads = list(self._children), ThreadPoolExecutor(count)

    def submit(self, function: Any, *arguments: object) -> Future[Any]:
        def call() -> Any:
            child = self._idle.pop()
            try:
                return child.call(function, *arguments, timeout_s=None)
            except Exception:
                child.close()  # a failed capture spoils the process
                raise
            finally:
                self._idle.append(child)

        return self._threads.submit(call)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for child in self._children:
            child.retire()


def _run(model: list[str], store: Path, folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    places = (override("engines_dir", str(store)), override("hydra.run.dir", str(folder)))
    done = harness.python("-m", "pipeline", *model, *_SETTINGS, *places, *arguments.set, check=False)
    if done.returncode:
        raise RuntimeError(f"it exited with {done.returncode}:\n{done.stdout[-1000:]}{done.stderr[-1000:]}")
    record: dict[str, Any] = files.read_json(folder / "run.json")
    return record


def _tune(name: str, exported: Future[Path] | None, scratch: Path, arguments: argparse.Namespace) -> _Tuned:
    """Tunes one model in a store of its own, so that it learns nothing from the others."""
    model = [override("model.onnx", str(exported.result()))] if exported else [f"model={name}", "batch=1"]
    first, second = scratch / name, scratch / f"{name}-again"
    try:
        record = _run(model, first, arguments.out / name, arguments)
        if not arguments.again:
            return _Tuned(record, None)
        shutil.copytree(first / winners.KIND, second / winners.KIND)
        return _Tuned(record, _run(model, second, arguments.out / f"{name}-again", arguments))
    finally:  # a search leaves an engine for each candidate
        shutil.rmtree(first, ignore_errors=True)


def _tuning_rows(name: str, tuned: _Tuned) -> Iterator[Row]:
    tuning = tuned.record["tuning"]
    yield Row(f"{name}, tuned", "the plain fp16 build", tuned.ms, tuned.ms * tuning["speedup"], details=tuning)
    ended = "" if tuning["finished"] else " (cut short)"
    yield Row(f"{name}, the search{ended}", "its target", tuning["seconds"], _TARGET_S, "s")
    if tuned.again:
        seconds = tuned.again["tuning"]["seconds"]
        yield Row(f"{name}, the search with its layers known", "its target", seconds, _KNOWN_TARGET_S, "s")


def _print_profile(tuned: _Tuned) -> None:
    """Prints what won, and the layers that hold the rest of the time, so that a missed target has its profile."""
    changes = dict(tuned.record["tuning"]["changes"])
    forms = sorted({entry.rpartition(":")[2] for entry in changes.pop("tuning.forms", ())})
    print(f"    kept: {changes or ''} {', '.join(forms)}")
    if distance := tuned.record["stages"]["benchmark"].get("limit"):
        print(f"    limit {distance['limit_ms']:.3f} ms, launches {distance['launch_ms']:.3f} ms, and above the limit:")
        for layer in distance["layers"][:_LAYERS_SHOWN]:
            described = f"{layer['count']} x {layer['name'][-60:]} ({'+'.join(layer['ops'][:4])})"
            print(f"    {layer['ms'] - layer['limit_ms']:7.3f} ms  {described}", flush=True)


def _means(tuned: Mapping[str, _Tuned], compiled_ms: Mapping[str, float]) -> Iterator[Row]:
    for title, names in _SETS.items():
        ratios = {
            "the plain fp16 build": [tuned[name].record["tuning"]["speedup"] for name in names if name in tuned],
            "torch.compile": [
                compiled_ms[name] / tuned[name].ms for name in tuned.keys() & compiled_ms.keys() & {*names}
            ],
        }
        for against, figures in ratios.items():
            if len(figures) > 1:
                work = f"Geometric mean of {len(figures)} of the {len(names)} {title} models"
                yield Row(work, against, 1, statistics.geometric_mean(figures), "")


def _stop_own_processes() -> None:
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


def table(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Tunes and compiles the chosen models, in the order given, and yields each figure as soon as it is known."""
    deadline = time.monotonic() + arguments.seconds
    names = list(dict.fromkeys(name for chosen in arguments.models for name in _SETS.get(chosen, [chosen])))
    exportable = [name for name in names if name in (*architectures.ALL, *architectures.HELD_OUT)]
    tuned: dict[str, _Tuned] = {}
    compiled_ms: dict[str, float] = {}
    with contextlib.ExitStack() as stack:
        searches = stack.enter_context(ThreadPoolExecutor(arguments.jobs))
        stack.callback(_stop_own_processes)
        stack.callback(searches.shutdown, wait=False, cancel_futures=True)
        torch = stack.enter_context(contextlib.closing(_TorchProcesses(arguments.torch_jobs)))
        folder = arguments.onnx or scratch / "onnx"
        export = functools.partial(architectures.export, small=arguments.small)
        exports = {name: torch.submit(export, name, folder) for name in exportable}
        pending: dict[Future[Any], tuple[str, str]] = {
            searches.submit(_tune, name, exports.get(name), scratch, arguments): (name, "tuning") for name in names
        }
        for name in () if arguments.no_torch else (name for name in exportable if name != "yolov5n"):
            pending[torch.submit(torch_compiled.compiled_ms, name, arguments.small)] = name, "torch.compile"
        while pending and (left_s := deadline - time.monotonic()) > 0:
            for future in futures.wait(pending, left_s, futures.FIRST_COMPLETED).done:
                name, work = pending.pop(future)
                if error := future.exception():  # the other models' figures are still wanted
                    print(f"{name}: {work} failed: {str(error)[-1500:]}", flush=True)
                    arguments.missing.append(f"{work} of {name}")
                    continue
                if work == "tuning":
                    tuned[name] = future.result()
                    yield from _tuning_rows(name, tuned[name])
                    _print_profile(tuned[name])
                else:
                    compiled_ms[name] = future.result()
                if name in tuned and name in compiled_ms:
                    yield Row(f"{name}, tuned", "torch.compile in a CUDA graph", tuned[name].ms, compiled_ms[name])
        arguments.missing += [f"{work} of {name}" for name, work in pending.values()]
        yield from _means(tuned, compiled_ms)


def _main() -> None:
    known = [*_SETS, *architectures.ALL, *architectures.HELD_OUT, *builtin_models.GENERATORS]
    cores, missing = system.usable_cores(), list[str]()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=known, default=list(_SETS), metavar="NAME", help=", ".join(known)
    )
    parser.add_argument("--jobs", type=int, default=1, help="models to tune at once")
    parser.add_argument(
        "--torch-jobs", type=int, default=max(1, cores // 4), help="models to export or compile at once"
    )
    parser.add_argument("--no-torch", action="store_true", help="leave out torch.compile")
    parser.add_argument("--again", action="store_true", help="tune each again, in a store that has only its winners")
    parser.add_argument("--seconds", type=float, default=86400, help="stop then, and report what is known")
    parser.add_argument("--onnx", type=Path, help="a folder that keeps the exported models between runs")
    parser.add_argument("--small", action="store_true", help="the architectures' small forms")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for each run")
    parser.set_defaults(missing=missing)
    os.environ.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_COMPILE_THREADS="1")  # the other cores are in use
    harness.main([table], parser, "tuning")
    sys.exit(f"Failed or unfinished: {', '.join(missing)}." if missing else 0)


if __name__ == "__main__":
    _main()
