"""Measures what needs no GPU: python -m benchmarks.cpu"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx

from benchmarks import harness
from benchmarks.harness import Row, footprint
from pipeline.core import files
from pipeline.core.units import MIB
from pipeline.sources import builtin_models

PIPELINE = ("-m", "pipeline")
CONVERT = """
import gc, sys, time, pathlib, psutil, numpy as np
gc.set_threshold(200_000)  # as the command does
from pipeline.graph.files import load, normalize
from pipeline.graph.edit import DT
from pipeline.graph.precision import hazards, mixed, ranges
path, started = pathlib.Path(sys.argv[1]), time.perf_counter()
if path.exists():
    model = normalize.load_normalized(path)
    measured = ranges.measure(model, [{"v0": np.ones(model.graph.inputs[0].shape.numpy(), np.float32)}])
    mixed.narrow(model, DT.FLOAT16, hazards.find(model, DT.FLOAT16, measured, 4))
    load.save(model, path.with_suffix(".out"))
    path.with_suffix(".seconds").write_text(str(time.perf_counter() - started))
"""


def _chain(path: Path, layers: int, width: int, seed: int = 0) -> Path:
    rng, nodes, weights = np.random.default_rng(seed), [], []
    for index in range(layers):
        weights.append(
            onnx.numpy_helper.from_array(
                rng.standard_normal((width, width), np.float32) * 1.5 / width**0.5, f"w{index}"
            )
        )
        nodes.append(onnx.helper.make_node("MatMul", [f"v{index}", f"w{index}"], [f"m{index}"]))
        nodes.append(onnx.helper.make_node("Tanh", [f"m{index}"], [f"v{index + 1}"]))
    ends = [
        onnx.helper.make_tensor_value_info(f"v{index}", onnx.TensorProto.FLOAT, [1, width]) for index in (0, layers)
    ]
    graph = onnx.helper.make_graph(nodes, "chain", ends[:1], ends[1:], weights)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def main_command(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measures the time, memory and engine size of one run from an empty store."""

    def run(precision: str) -> tuple[float, float, int]:
        folder = scratch / precision
        cost = footprint(
            *PIPELINE, "model=yolov5", f"precision={precision}", f"engines_dir={folder}", f"hydra.run.dir={folder}"
        )
        return *cost, files.read_json(folder / "run.json")["stages"]["build"]["engine_bytes"]

    half, full = run("fp16"), run("fp32")
    yield Row("`model=yolov5 precision=fp16` from an empty store", "the budget", half[0], 30, "s")
    yield Row("Its peak memory, with its child", "the budget", half[1], 2048, "MiB")
    yield Row("Its engine", "the fp32 engine", half[2] / MIB, full[2] / MIB, "MiB")


def reuse(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Times a run that reuses its engine, beside Polygraphy building one."""
    onnx.save(builtin_models.generate("yolov5", 1), model := scratch / "yolov5s.onnx")
    overrides = (
        f"model.onnx={model}",
        "stages=[parse,build]",
        f"engines_dir={scratch}",
        f"hydra.run.dir={scratch / 'run'}",
    )
    ms = harness.interleave(
        {
            "ours": lambda: harness.python(*PIPELINE, *overrides),
            "theirs": lambda: harness.polygraphy("convert", model, "--convert-to", "trt", "-o", scratch / "their.plan"),
        },
        calls=1,
        rounds=11,
    )
    yield Row("A rerun that reuses the YOLOv5s engine", "`polygraphy convert`", ms["ours"], ms["theirs"])


def conversion(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measures how conversion to fp16 scales with nodes and with weights."""
    sizes = {"few": (250, 32), "many": (2500, 32), "light": (40, 512), "heavy": (40, 1619)}
    paths = {name: _chain(scratch / f"{name}.onnx", *size) for name, size in sizes.items()}
    times: dict[str, list[float]] = {name: [] for name in paths}
    peaks = dict.fromkeys(paths, 0.0)
    for _ in range(7):
        for name, path in paths.items():
            peaks[name] = max(peaks[name], footprint("-c", CONVERT, path)[1])
            times[name].append(float(path.with_suffix(".seconds").read_text(encoding="utf-8")))
    few, many, light, heavy = map(statistics.median, times.values())
    idle = footprint("-c", CONVERT + "time.sleep(0.2)", scratch / "none")[1]
    file_mib = paths["heavy"].stat().st_size / MIB
    yield Row("Ranges and conversion, 5,000 nodes", "10 times that of 500 nodes", many, 10 * few, "s")
    yield Row("The same, 400 MiB of weights", "10 times that of 40 MiB", heavy, 10 * light, "s")
    yield Row("Its peak memory above the imports'", "4 times the file", peaks["heavy"] - idle, 4 * file_mib, "MiB")


def logs(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measures how `explain` scales with the size of a log."""
    lines = "[01/01/2025-00:00:00] [V] [TRT] Tactic: 0x000000000000003c Time: 0.0123\n" * 9
    lines += "[01/01/2025-00:00:00] [W] [TRT] Skipping tactic 3 due to insufficient memory on requested size of 9385\n"
    costs = []
    for megabytes in (10, 100):
        (scratch / "log").write_text(lines * (megabytes * 10**6 // len(lines)), encoding="utf-8")
        costs.append(footprint(*PIPELINE, "explain", scratch / "log"))
    yield Row("`explain` on a 100 MB verbose log", "10 times a 10 MB log", costs[1][0], 10 * costs[0][0], "s")
    yield Row("Its peak memory", "the budget", costs[1][1], 200, "MiB")


def sweeps(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measures how a sweep scales with workers and with jobs."""

    def sweep(name: str, *overrides: str) -> tuple[float, float]:
        return footprint(
            *PIPELINE, "-m", *overrides, f"engines_dir={scratch / name}", f"hydra.sweep.dir={scratch / name}"
        )

    jobs = ("model=yolov5", "model.width=0.25,0.5", "precision=fp16,fp32", "batch=1,2", "launcher=parallel")
    one, two = (sweep(f"workers{count}", *jobs, f"hydra.launcher.n_jobs={count}")[0] for count in (1, 2))
    yield Row("A cold sweep of 8 jobs, two workers", "one worker", two, one, "s")
    model = f"model.onnx={_chain(scratch / 'tiny.onnx', 1, 8)}"
    short, long = (sweep(f"jobs{count}", model, f"workspace=range(1,{count + 1})") for count in (20, 200))
    yield Row("Time for each job in a sweep of 200", "a sweep of 20", long[0] / 200, short[0] / 20, "s")
    yield Row("Its peak memory", "a sweep of 20", long[1], short[1], "MiB")


if __name__ == "__main__":
    harness.main([main_command, reuse, conversion, logs, sweeps], argparse.ArgumentParser(description=__doc__), "cpu")
