"""Times tuned fp16 engines beside plain ones, on a GPU: python -m benchmarks.tuning

Each ratio is that of the tuner's last race, in which the two take turns in one process. The run folders hold the trials
and the tuned engines' kernels. The architectures need torch, torchvision and transformers.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from benchmarks import architectures, harness
from benchmarks.harness import Row
from pipeline.config.speed import TuningSettings
from pipeline.core import files
from pipeline.core.overrides import override
from pipeline.sources import builtin_models

_SETTINGS = (
    "precision=fp16",
    "tune=true",
    "require_gpu=true",
    "benchmark.duration_s=0.5",
    "benchmark.batch_curve=false",
)


def _tune(name: str, model: Sequence[str], scratch: Path, arguments: argparse.Namespace) -> list[Row]:
    """Tunes one model in a store of its own, so that nothing is reused or remembered from another."""
    places = (override("engines_dir", str(scratch / name)), override("hydra.run.dir", str(arguments.out / name)))
    done = harness.python("-m", "pipeline", *model, *_SETTINGS, *places, *arguments.set, check=False)
    if done.returncode:
        raise RuntimeError(f"{name} exited with {done.returncode}:\n{done.stdout[-1000:]}{done.stderr[-1000:]}")
    record = files.read_json(arguments.out / name / "run.json")
    tuning, ms = record["tuning"], record["stages"]["benchmark"]["compute_ms"]["median"]
    ended = "finished" if tuning["finished"] else "cut short"
    return [
        Row(f"{name}, tuned, compute", "the plain fp16 build", ms, ms * tuning["speedup"], details=tuning),
        Row(
            f"{name}, the search ({ended}, {arguments.jobs} at once)",
            "its default budget",
            tuning["seconds"],
            TuningSettings.budget_s,
            "s",
        ),
    ]


def _table(models: Mapping[str, Sequence[str]], scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    speedups, failures = [], []
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for future in as_completed([pool.submit(_tune, *model, scratch, arguments) for model in models.items()]):
            if error := future.exception():  # the other models' figures are still wanted
                failures.append(str(error))
                continue
            speedups.append(future.result()[0].peer / future.result()[0].ours)
            yield from future.result()
    if failures:
        raise RuntimeError("\n".join(failures))
    if len(speedups) > 1:
        yield Row(
            f"Geometric mean of those {len(speedups)}",
            "the plain fp16 build",
            1,
            statistics.geometric_mean(speedups),
            "",
        )


def _chosen(names: Sequence[str], arguments: argparse.Namespace) -> list[str]:
    return [name for name in arguments.models or names if name in names]


def _exported(names: Sequence[str], scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    paths = architectures.export_all(
        _chosen(names, arguments), arguments.onnx or scratch / "onnx", small=arguments.small
    )
    return _table({name: [override("model.onnx", str(path))] for name, path in paths.items()}, scratch, arguments)


def common(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Tunes the common architectures."""
    return _exported(architectures.COMMON, scratch, arguments)


def others(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Tunes the architectures that have a few very slow layers."""
    return _exported(architectures.SLOW_LAYERS, scratch, arguments)


def builtin(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Tunes the built-in models."""
    return _table(
        {name: [f"model={name}", "batch=1"] for name in _chosen(list(builtin_models.GENERATORS), arguments)},
        scratch,
        arguments,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*architectures.COMMON, *architectures.SLOW_LAYERS, *builtin_models.GENERATORS]
    )
    parser.add_argument("--jobs", type=int, default=1, help="models to tune at once; the searches then take longer")
    parser.add_argument("--onnx", type=Path, help="a folder that keeps the exported models between runs")
    parser.add_argument("--small", action="store_true", help="the architectures' small forms")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more overrides for each run")
    harness.main([common, others, builtin], parser, "tuning")
