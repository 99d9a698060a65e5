"""Measures in CPU seconds how the store and `status` scale: python -m benchmarks.store"""

from __future__ import annotations

import argparse
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.harness import Row
from pipeline.cache import bundle, selection
from pipeline.cache.entries import Store
from pipeline.core import files
from pipeline.sources import builtin_models

_EXPERIMENT = """# @package _global_
export: {to: 'dist/${model.name}/sm${builder.compute_capabilities.0}'}
hydra: {mode: MULTIRUN, sweeper: {params: {model: 'glob(net*)', builder.compute_capabilities: '[8.6],[8.9]'}}}
"""


def _cpu_s(*arguments: object) -> float:
    """Returns the CPU seconds of one command, start-up included."""
    before = psutil.Process().cpu_times()
    harness.python("-m", "pipeline", *arguments)
    after = psutil.Process().cpu_times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def _bundle_of(count: int, folder: Path) -> Path:
    def make(entry: Path) -> dict[str, str]:
        (entry / "model.onnx").write_bytes(os.urandom(4096))
        return {"model": "net"}

    store = Store(folder / f"from{count}")
    for number in range(count):
        store.get_or_create("graphs", files.fingerprint(number), make)
    bundle.export(path := folder / f"{count}.zip", selection.everything(store), None, None)
    return path


def importing(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measures how importing a bundle scales with its entries."""
    counts = (1, arguments.entries // 4, arguments.entries)
    start_s, quarter_s, whole_s = (
        _cpu_s("cache", "import", _bundle_of(count, scratch), f"engines_dir={scratch / f'to{count}'}")
        for count in counts
    )
    work = f"Import {arguments.entries} entries, after start-up"
    yield Row(work, f"Four imports of {counts[1]}", whole_s - start_s, 4 * (quarter_s - start_s), "s")


def status(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Times `status` on 20 exports."""
    for number in range(10):
        files.write_bytes(
            path := scratch / f"net{number}.onnx",
            builtin_models.generate("dual_input", 0.01 * (number + 1)).SerializeToString(),
        )
        files.write_text(scratch / "conf" / "model" / f"net{number}.yaml", f"name: net{number}\nonnx: '{path}'\n")
    files.write_text(
        scratch / "conf" / "experiment" / "app.yaml", _EXPERIMENT.replace("dist/", f"{scratch.as_posix()}/dist/")
    )
    release = (
        "experiment=app",
        "stages=[build]",
        f"engines_dir={scratch / 'engines'}",
        "--config-dir",
        scratch / "conf",
    )
    harness.python("-m", "pipeline", *release, f"hydra.sweep.dir={scratch / 'sweep'}")
    commands = {
        "all": ("status", *release),
        "`status` of one target": ("status", *release, "model=net0", "builder.compute_capabilities=[8.6]"),
        "One run that finds its engine in the store": (
            "model=net0",
            "builder.compute_capabilities=[8.6]",
            *release[1:],
            f"hydra.run.dir={scratch / 'run'}",
        ),
    }
    rounds = [{name: _cpu_s(*words) for name, words in commands.items()} for _ in range(7)]
    all_s, *others = (statistics.median(seconds[name] for seconds in rounds) for name in commands)
    for against, other_s in zip(list(commands)[1:], others, strict=True):
        yield Row("`status` of 20 targets", against, all_s, other_s, "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=2000)
    harness.main([importing, status], parser, "store")
