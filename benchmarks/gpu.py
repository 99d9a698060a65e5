"""Times the pipeline beside Polygraphy, bare CUDA and PyTorch on one GPU: python -m benchmarks.gpu --yolo FILE"""

from __future__ import annotations

import argparse
import collections
import functools
import importlib.util
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import psutil

import pipeline
from benchmarks import harness, peers
from benchmarks.harness import Row, interleave, repeat
from pipeline.config.speed import BenchmarkSettings
from pipeline.core import files
from pipeline.core.overrides import override
from pipeline.core.units import MIB
from pipeline.runtime import timer
from pipeline.trt import capabilities, environment

QUICK = ("benchmark.duration_s=0.5", "benchmark.batch_curve=false")
PARSE_TO_VERIFY = "stages=[parse,build,verify]"


def _run(arguments: argparse.Namespace, name: str, *overrides: str) -> pipeline.Run:
    run = pipeline.run(
        *overrides, f"engines_dir={arguments.out / 'engines'}", "require_gpu=true", folder=arguments.out / name
    )
    if run.exit_code:
        raise RuntimeError(run.record["error"])
    return run


def _images(engine: pipeline.Engine) -> tuple[str, np.ndarray]:
    ((name, pinned),) = engine.pinned_inputs().items()
    return name, np.random.default_rng(0).random(pinned.shape, np.float32).astype(pinned.dtype)


def _streamed(engine: pipeline.Engine, inputs: object, calls: int) -> None:
    collections.deque(engine.stream(itertools.repeat(inputs, calls)), maxlen=0)


def _parts_ms(engine: pipeline.Engine, feeds: dict[str, np.ndarray]) -> dict[str, float]:
    timing = timer.measure(engine, feeds, BenchmarkSettings(duration_s=0.2, warmup_ms=20))
    return {part: float(np.median(timing.column(part))) for part in ("copy_in_ms", "compute_ms", "copy_out_ms")}


def _compute_ms(engine: pipeline.Engine, feeds: dict[str, np.ndarray]) -> float:
    return _parts_ms(engine, feeds)["compute_ms"]


def runtime(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Times each way to call an engine, beside Polygraphy and a bare CUDA-graph loop."""
    run, calls = _run(arguments, "yolov5n", f"model.onnx={arguments.yolo}", "precision=fp16"), 200
    assert run.engine
    with (
        pipeline.open_engine(run.folder) as engine,
        peers.polygraphy_runner(run.engine, run.record["environment"]["backend"]) as runner,
    ):
        name, array = _images(engine)
        pinned, bare = engine.pinned_inputs(), peers.Bare(engine, array)
        pinned[name][...] = array
        for key, peer_output in runner.infer({name: array}).items():
            np.testing.assert_allclose(engine(array)[key], peer_output, rtol=0.02, atol=0.02)
        turns: list[dict[str, float]] = []
        ms = interleave(
            {
                "polygraphy": repeat(lambda: runner.infer({name: array}), calls),
                "numpy in and out": repeat(lambda: engine(array), calls),
                "through pinned buffers": repeat(lambda: engine(pinned), calls),
                "streamed, host to host": lambda: _streamed(engine, array, calls),
                "streamed from pinned buffers": lambda: _streamed(engine, pinned, calls),
                "host copy": repeat(lambda: np.copyto(pinned[name], array), calls),
                "bare": lambda: bare.replay(calls),
                "stage": lambda: turns.append(_parts_ms(engine, {name: array})),
            },
            calls,
        )
        bare.close()
    for way in ("numpy in and out", "through pinned buffers", "streamed, host to host", "streamed from pinned buffers"):
        yield Row(f"YOLOv5n, {way}", "Polygraphy `TrtRunner.infer`", ms[way], ms["polygraphy"])
    parts = {part: statistics.median(turn[part] for turn in turns) for part in turns[0]}
    yield Row(
        "YOLOv5n, through pinned buffers",
        "its copy in, compute and copy out, as the GPU times them",
        ms["through pinned buffers"],
        sum(parts.values()),
        details=parts,
    )
    yield Row(
        "YOLOv5n, numpy in and out",
        "those three, and one copy of the input in host memory",
        ms["numpy in and out"],
        sum(parts.values()) + ms["host copy"],
        details={"host_copy_ms": ms["host copy"]},
    )
    yield Row(
        "YOLOv5n, compute as the benchmark stage reports it", "a bare CUDA-graph loop", parts["compute_ms"], ms["bare"]
    )


def superres(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Times the tuned superres model beside its plain build and PyTorch."""
    # Tuned and verified at batch 1, where the GPU is already full, since a CPU takes minutes to verify batch 8.
    model: tuple[str, ...] = ("model=superres", "precision=fp16")
    calls = 20
    tuning = _run(
        arguments, "superres-search", *model, "tune=true", f"tuning.budget_s={arguments.budget}", *QUICK
    ).record["tuning"]
    model += ("batch=8", "stages=[build,benchmark]", "benchmark.duration_s=1")
    plain_run = _run(arguments, "superres-plain", *model)
    tuned_run = _run(arguments, "superres-tuned", *model, *(override(*change) for change in tuning["changes"].items()))
    with pipeline.open_engine(plain_run.folder) as plain, pipeline.open_engine(tuned_run.folder) as tuned:
        name, array = _images(plain)
        bare, feeds = peers.Bare(plain, array), {name: array}
        compute: dict[str, list[float]] = {"plain": [], "tuned": []}
        contenders = {
            "pageable": repeat(bare.pageable, calls),
            "streamed": lambda: _streamed(tuned, array, calls),
            "plain": lambda: compute["plain"].append(_compute_ms(plain, feeds)),
            "tuned": lambda: compute["tuned"].append(_compute_ms(tuned, feeds)),
        }
        if importlib.util.find_spec("torch"):
            replay, result = peers.torch_superres(Path(plain_run.record["stages"]["parse"]["source"]), array)
            replay(1)
            np.testing.assert_allclose(result(), next(iter(tuned(array).values())), atol=0.1)
            contenders["torch"] = lambda: replay(calls)
        ms = interleave(contenders, calls) | {key: statistics.median(times_ms) for key, times_ms in compute.items()}
        bare.close()
    work = "superres 8x256x256x3 fp16, tuned"
    yield Row(f"{work}, compute", "the plain build", ms["tuned"], ms["plain"], details=tuning)
    yield Row(
        f"{work}, streamed, host to host",
        "pageable synchronous copies on the plain build",
        ms["streamed"],
        ms["pageable"],
    )
    if "torch" in ms:
        yield Row(f"{work}, compute", "PyTorch (cuDNN, fp16, channels-last, CUDA graph)", ms["tuned"], ms["torch"])


def _products(path: Path, rows: int, *widths: int) -> str:
    """Returns the override for a stack of matrix products with a Relu between each two."""
    rng, last = np.random.default_rng(0), len(widths) - 1
    layers = " ".join(f"r{i} = Relu(y{i - 1}) y{i} = MatMul(r{i}, w{i})" for i in range(2, last + 1))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["": 18]> products (float[{rows},{widths[0]}] x) '
        f"=> (float[{rows},{widths[-1]}] y{last}) {{ y1 = MatMul(x, w1) {layers} }}"
    )
    for index, shape in enumerate(itertools.pairwise(widths), 1):
        weights = rng.standard_normal(shape, np.float32) / math.sqrt(shape[0])
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{index}"))
    onnx.save(model, path)
    return override("model.onnx", str(path))


def options(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Times the tuning options that no built-in model calls for at batch 1."""
    head = _products(scratch / "head.onnx", 128, 256, 30522)  # BERT's vocabulary, which is no multiple of 8
    np.save(scratch / "rows.npy", np.random.default_rng(0).random((4096, 1024), np.float32))
    stack = (
        _products(scratch / "stack.onnx", 4096, 1024, 4096, 1024),
        override("calibration.data", str(scratch / "rows.npy")),
    )
    gpu = environment.find_host("auto", None, None).gpu
    quantized = ("int8", "fp8") if gpu and capabilities.has_precision(gpu.compute_capability, "fp8") else ("int8",)
    for index, (work, model, option) in enumerate(
        (
            ("dual_input, batch 8 of 1 to 16", ("model=dual_input", "batch=[1,8,16]"), "builder.opt_profile=true"),
            ("A 128x256 by 256x30522 product", (head,), "tuning.rewrites=[pad_products]"),
            *(("4096 rows through 1024x4096 and 4096x1024", stack, f"precision={name}") for name in quantized),
        )
    ):
        runs = [
            _run(arguments, f"option{index}-{name}", *model, "precision=fp16", PARSE_TO_VERIFY, *more)
            for name, more in (("plain", ()), ("changed", (option,)))
        ]
        with pipeline.open_engine(runs[0].folder) as plain, pipeline.open_engine(runs[1].folder) as changed:
            feeds, rng = plain.pinned_inputs(), np.random.default_rng(0)
            for array in feeds.values():
                array[...] = rng.random(array.shape, np.float32)
            turns = [(_compute_ms(changed, feeds), _compute_ms(plain, feeds)) for _ in range(7)]
        changed_ms, plain_ms = np.median(turns, axis=0).tolist()
        yield Row(f"{work}, with `{option}`, compute", "the plain fp16 build", changed_ms, plain_ms)


def whole_run(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Times building and verifying YOLOv5n, beside `polygraphy run`."""
    times: dict[str, list[float]] = collections.defaultdict(list)
    for turn in range(arguments.rounds):
        # Polygraphy's default tolerance fails this correct engine, so it is given one that passes.
        peer_command = ("run", arguments.yolo, "--trt", "--onnxrt", "--atol", "10", "--rtol", "0.1")
        times["polygraphy"].append(harness.seconds(functools.partial(harness.polygraphy, *peer_command)))
        for state in ("cold", "again"):
            folder = scratch / f"{state}{turn}"
            overrides = (
                f"model.onnx={arguments.yolo}",
                PARSE_TO_VERIFY,
                f"engines_dir={scratch / str(turn)}",
                f"hydra.run.dir={folder}",
            )
            times[state].append(harness.seconds(functools.partial(harness.python, "-m", "pipeline", *overrides)))
            cache = files.read_json(folder / "run.json")["stages"]["verify"]["engine"].get("runtime_cache")
            times[f"context {state}"] += [cache["context_s"]] if cache else []
    median = {name: statistics.median(seconds) for name, seconds in times.items() if seconds}
    for state in ("cold", "again"):
        yield Row(
            f"Build and verify YOLOv5n, {state}",
            "`polygraphy run --trt --onnxrt`",
            median[state],
            median["polygraphy"],
            "s",
        )
    if "context cold" in median:
        yield Row(
            "YOLOv5n's context in a new process, warm runtime cache",
            "no cache",
            median["context again"],
            median["context cold"],
            "s",
        )


def _host_mib() -> float:
    return psutil.Process().memory_info().rss / MIB


def _growth_mib(call: Callable[[np.ndarray], object], images: list[np.ndarray]) -> float:
    before = _host_mib()
    for image in images:
        call(image)
    return (_host_mib() - before) / len(images)


def memory(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measures how host and device memory grow over many calls with changing shapes."""
    profile = r"model.profiles=[{input\:0:{min:1x8x8x3,opt:1x32x32x3,max:4x64x64x3}}]"
    run = _run(
        arguments,
        "changing-shapes",
        "model=superres",
        "model.width=0.125",
        "precision=fp16",
        profile,
        PARSE_TO_VERIFY,
    )
    sides = (16, 32, 48, 64)
    images = [np.zeros((*size, 3), np.float32) for size in itertools.product((1, 2, 3), sides, sides)]
    work = f"10,000 more calls over {len(images)} shapes"

    def soak(engine: pipeline.Engine, call: Callable[[np.ndarray], object], among: list[np.ndarray]) -> Any:
        """Returns the MiB of host and of device memory in use, after 1,000 calls and after 10,000 more."""
        rng, marks = np.random.default_rng(0), []
        for calls in (1_000, 10_000):
            for index in rng.integers(len(among), size=calls):
                call(among[index])
            in_use = run.record["environment"]["gpu"]["memory_bytes"] - engine.session.cuda.free_bytes()
            marks.append((_host_mib(), in_use / MIB))
        return np.transpose(marks).tolist()

    with pipeline.open_engine(run.folder) as engine:
        for image in images[:16]:  # by now every context exists
            engine(image)
        for_a_shape = _growth_mib(engine, images[16:])
        host, device = soak(engine, engine, images)
        yield Row(f"Host memory after {work}", "after the first 1,000", host[1], host[0], "MiB")
        yield Row(f"Device memory after {work}", "after the first 1,000", device[1], device[0], "MiB")
        bare, among = peers.Bare(engine, images[-1]), images[16:32]
        bare_mib = _growth_mib(bare.resized, among)
        yield Row("Host memory for each shape not seen before", "a bare TensorRT context", for_a_shape, bare_mib, "MiB")
        bare_host, _ = soak(engine, bare.resized, among)
        bare.close()
        gains = (host[1] - host[0], bare_host[1] - bare_host[0])
        yield Row("Host memory gained in those calls", "a bare TensorRT context", *gains, "MiB")
    with pipeline.open_engine(run.folder, max_graphs=len(images)) as engine:
        for kind, (before, after) in zip(("Host", "Device"), soak(engine, engine, images), strict=True):
            yield Row(
                f"{kind} memory after {work}, `max_graphs={len(images)}`", "after the first 1,000", after, before, "MiB"
            )


def sweep(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Compares the compute times of a parallel sweep with those of a serial one."""
    jobs = (
        "-m",
        "model=superres,dual_input",
        "precision=fp16,tf32",
        "benchmark.duration_s=1",
        "benchmark.layers=false",
        "stages=[build,benchmark]",
    )
    compute = {}
    for name, launcher in (("parallel", ["+launcher=parallel"]), ("serial", [])):
        harness.python(
            "-m", "pipeline", *jobs, *launcher, f"engines_dir={scratch}", f"hydra.sweep.dir={arguments.out / name}"
        )
        compute[name] = [row["compute_ms"] for row in files.read_json(arguments.out / name / "summary.json")["jobs"]]
    worst = max(
        zip(compute["parallel"], compute["serial"], strict=True), key=lambda pair: abs(math.log(pair[0] / pair[1]))
    )
    yield Row("Compute time in a parallel sweep, the job that differs most", "a serial sweep", *worst, details=compute)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--yolo", type=Path, required=True, help="YOLOv5n as an fp16 ONNX file, from Ultralytics' v7.0 release"
    )
    parser.add_argument("--budget", type=float, default=120, help="seconds to tune superres")
    parser.add_argument("--rounds", type=int, default=3, help="how often to time whole commands")
    harness.main([runtime, superres, options, whole_run, memory, sweep], parser, "gpu")
