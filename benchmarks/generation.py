"""Generation in SmolLM2-135M's and whisper-base's shapes, beside compiled transformers. python -m benchmarks.generation

The weights are random, and both sides run in fp16. Each side of each model prepares in a process of its own, all at
once. A model is timed as soon as its engines are ready and transformers has stopped compiling.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import pipeline
from benchmarks import harness
from benchmarks.harness import Row
from pipeline.core.overrides import override
from pipeline.core.signature import shapes
from pipeline.core.units import MIB
from pipeline.trt.cuda import open_cuda
from pipeline.trt.cuda.memory import DeviceBuffer
from pipeline.trt.session import ExecutionContext

_ROUNDS = 7


def smollm2(transformers: Any, layers: int | None) -> Any:
    """Returns a model with the sizes of SmolLM2-135M."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(
        vocab_size=49152, num_hidden_layers=layers or 30, tie_word_embeddings=True, pad_token_id=2, **sizes
    )
    return transformers.LlamaForCausalLM(config)


def whisper_base(transformers: Any, layers: int | None) -> Any:
    """Returns a model with the sizes and the special tokens of whisper-base."""
    sizes = {"layers": layers or 6, "attention_heads": 8, "ffn_dim": 2048}
    tokens = {"decoder_start_token_id": 50258, "bos_token_id": 50257, "eos_token_id": 50257, "pad_token_id": 50257}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(d_model=512, **both, **tokens))
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=448,
        is_multilingual=True,
        lang_to_id={"<|en|>": 50259},
        task_to_id={"translate": 50358, "transcribe": 50359},
        no_timestamps_token_id=50363,
        begin_suppress_tokens=[220, 50257],
        suppress_tokens=list(range(50364, 51865)),  # after a timestamp, transformers would decode the window again
    )
    return model


@dataclass(frozen=True)
class Workload:
    """Describes a model, and what both sides generate with it."""

    name: str
    make: Callable[[Any, int | None], Any]
    new_tokens: int
    max_length: int
    hears: bool = False

    def model(self, layers: int | None) -> Any:
        """Returns the model, with the same random weights on each call."""
        import torch

        torch.manual_seed(0)
        return self.make(importlib.import_module("transformers"), layers).eval()

    def inputs(self) -> np.ndarray:
        """Returns the spectrogram of 30 s of audio, or a prompt of 32 tokens."""
        rng = np.random.default_rng(0)
        return rng.standard_normal((1, 80, 3000), np.float32) if self.hears else rng.integers(3, 49152, (1, 32))

    def options(self) -> dict[str, Any]:
        """Returns the options of `generate`, which both sides spell alike."""
        options = {"max_new_tokens": self.new_tokens, "min_new_tokens": self.new_tokens, "do_sample": False}
        return options | ({"language": "en", "task": "transcribe"} if self.hears else {})


WORKLOADS = {
    "smollm2": Workload("SmolLM2-135M's shape", smollm2, new_tokens=200, max_length=512),
    "whisper": Workload("whisper-base's shape", whisper_base, new_tokens=100, max_length=448, hears=True),
}


def build(workload: Workload, layers: int | None, scratch: Path, store: Path, run_folder: Path) -> int:
    """Saves the checkpoint and runs the pipeline on it. Returns the size of its weights in fp16."""
    model = workload.model(layers)
    model.save_pretrained(scratch / "checkpoint")
    if workload.hears:
        importlib.import_module("transformers").WhisperFeatureExtractor().save_pretrained(scratch / "checkpoint")
    run = pipeline.run(
        override("model.checkpoint", str(scratch / "checkpoint")),
        override("engines_dir", str(store)),
        f"generation.max_length={workload.max_length}",
        "generation.max_new_tokens=4",  # of the calls that are recorded for each part, which nothing here verifies
        "verify.batches=1",
        "precision=fp16",
        "stages=[parse,build]",
        folder=run_folder,
    )
    if run.exit_code:
        raise RuntimeError(run.record["error"])
    return 2 * sum(parameter.numel() for parameter in model.parameters())


@dataclass(frozen=True)
class TimedCall:
    """Holds one call's tokens and times."""

    tokens: list[int]
    total_ms: float
    first_token_ms: float = math.nan


@functools.cache
def _peer(workload: Workload, layers: int | None) -> Any:
    import torch

    return workload.model(layers).to("cuda", torch.half)


def time_peer(workload: Workload, layers: int | None) -> TimedCall:
    """Times one call of transformers, which compiles for a static cache."""
    import torch

    model, started = _peer(workload, layers), time.perf_counter()
    inputs = torch.from_numpy(workload.inputs()).to("cuda", torch.half if workload.hears else torch.int64)
    tokens = model.generate(inputs, cache_implementation="static", **workload.options())[0].tolist()
    elapsed_ms = 1000 * (time.perf_counter() - started)
    if not importlib.import_module("torch._dynamo.utils").counters["stats"]["unique_graphs"]:
        raise RuntimeError("transformers compiled nothing")
    return TimedCall(tokens[0 if workload.hears else inputs.shape[1] :], elapsed_ms)


@functools.cache
def _engine(run_folder: Path, kernels: Path) -> Any:
    return pipeline.open_engine(run_folder, cache=kernels)


def time_ours(workload: Workload, run_folder: Path, kernels: Path) -> TimedCall:
    """Times one call of `generate`, and its first token."""
    engine, started = _engine(run_folder, kernels), time.perf_counter()
    stream = engine.generate(workload.inputs(), stream=True, **workload.options())
    tokens, first_ms = [next(stream)], 1000 * (time.perf_counter() - started)
    tokens += stream
    return TimedCall(list(map(int, tokens)), 1000 * (time.perf_counter() - started), first_ms)


@functools.cache
def _bare_step(run_folder: Path, kernels: Path) -> tuple[ExecutionContext, int]:
    """Returns a context of the decoder whose CUDA graph holds one step and nothing else, and its stream."""
    session = _engine(run_folder, kernels).engines["decoder"].session
    context = ExecutionContext(session, DeviceBuffer(session.cuda), specialize=True, use_graph=True)
    point, stream = shapes.corner(session.profiles[0], "min"), session.cuda.create_stream()
    context.bind(point, stream, session.pick_profile(point))
    for buffer in context.buffers.values():
        session.cuda.fill_zeros(buffer.pointer, buffer.size_bytes, stream)
    for _ in range(2):
        context.enqueue(stream)
    session.cuda.sync_stream(stream)
    return context, stream


def time_bare_loop(steps: int, run_folder: Path, kernels: Path) -> float:
    """Returns the milliseconds of a step when its CUDA graph is launched again and again, and nothing is read."""
    (context, stream), cuda = _bare_step(run_folder, kernels), open_cuda("cuda-bindings", 0)
    assert context.graph is not None
    started = time.perf_counter()
    for _ in range(steps):
        cuda.launch(context.graph, stream)
    cuda.sync_stream(stream)
    return 1000 * (time.perf_counter() - started) / steps


def _bytes_by_process() -> dict[int, int]:
    with contextlib.suppress(Exception):
        nvml = importlib.import_module("pynvml")
        nvml.nvmlInit()
        processes = nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByIndex(0))
        return {process.pid: int(process.usedGpuMemory) for process in processes}
    return {}


@functools.cache
def _own_process() -> int | None:
    """Returns the driver's id for this process, which in a container is not its own: the one that a probe grows."""
    cuda, probe_bytes = open_cuda("cuda-bindings", 0), 202 * MIB
    before, pointer = _bytes_by_process(), cuda.malloc(probe_bytes)
    grown = [pid for pid, used in _bytes_by_process().items() if used - before.get(pid, 0) == probe_bytes]
    cuda.free(pointer)
    return grown[0] if len(grown) == 1 else None


def _used_bytes() -> int:
    """Returns this process's GPU memory, or where the driver does not tell that, a figure that all processes move."""
    pid = _own_process()
    return -open_cuda("cuda-bindings", 0).free_bytes() if pid is None else _bytes_by_process()[pid]


def measure_memory(workload: Workload, run_folder: Path, kernels: Path) -> dict[str, int]:
    """Returns the most GPU memory while generating, above an empty context. It needs a process of its own."""
    empty = _used_bytes()
    with _engine(run_folder, kernels) as engine:
        loaded = _used_bytes() - empty
        engine.generate(workload.inputs(), **workload.options())
        stream = engine.generate(workload.inputs(), stream=True, **workload.options())
        peak = max(_used_bytes() for index, _ in enumerate(stream) if index % 20 == 0) - empty
        (runner,) = engine.runners
        return {"peak": peak, "after_loading": loaded, "cache": runner.cache_bytes, **runner.memory_bytes()}


def _warm_up(workload: Workload, run_folder: Path, kernels: Path) -> None:
    for _ in range(2):
        time_ours(workload, run_folder, kernels)
    time_bare_loop(1, run_folder, kernels)


def _save_kernels(run_folder: Path, kernels: Path) -> None:
    _engine(run_folder, kernels).close()


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


class Comparison:
    """Holds the processes of both sides for one workload. They start to prepare at once."""

    def __init__(self, key: str, scratch: Path, arguments: argparse.Namespace, stack: contextlib.ExitStack) -> None:
        self._workload = workload = WORKLOADS[key]
        self._layers, self._files = arguments.layers, (arguments.out / key, scratch / key / "kernels")
        self._ours, self._fresh = stack.enter_context(_process()), stack.enter_context(_process())
        self._theirs = None if arguments.no_peer else stack.enter_context(_process())
        store = arguments.store or scratch / key / "engines"
        self._built = self._ours.submit(build, workload, self._layers, scratch / key, store, self._files[0])
        self.ready = self._ours.submit(_warm_up, workload, *self._files)
        self.peer_calls: list[Future[TimedCall]] = []
        if self._theirs:
            self.peer_calls = [self._theirs.submit(time_peer, workload, self._layers) for _ in range(3)]

    def rows(self) -> Iterator[Row]:
        """Times the two sides and the bare loop in turn, and then measures memory."""
        workload, count = self._workload, self._workload.new_tokens
        weight_bytes = self._built.result()
        self.ready.result()
        ours, bare_ms, theirs = [], [], []
        for _ in range(_ROUNDS):
            ours.append(self._ours.submit(time_ours, workload, *self._files).result())
            bare_ms.append(self._ours.submit(time_bare_loop, count, *self._files).result())
            if self._theirs:
                theirs.append(self._theirs.submit(time_peer, workload, self._layers).result())
        if any(len(call.tokens) != count for call in (*ours, *theirs)):
            raise RuntimeError(f"a side did not generate {count} tokens")
        details: dict[str, Any]
        if theirs:
            same = [a == b for a, b in zip(ours[0].tokens, theirs[0].tokens, strict=True)]
            ours_ms, theirs_ms = ([call.total_ms for call in side] for side in (ours, theirs))
            details = {"ours_ms": ours_ms, "theirs_ms": theirs_ms, "same_tokens": [*same, False].index(False)}
            work, against = f"{workload.name}, {count} tokens", "transformers generate, static cache, compiled"
            yield Row(work, against, statistics.median(ours_ms), statistics.median(theirs_ms), details=details)
        step_ms = statistics.median((call.total_ms - call.first_token_ms) / (count - 1) for call in ours)
        details = {"first_token_ms": statistics.median(call.first_token_ms for call in ours), "bare_ms": bare_ms}
        against = "a bare CUDA-graph loop over the step engine"
        yield Row(f"{workload.name}, one token", against, step_ms, statistics.median(bare_ms), details=details)
        self._ours.submit(_save_kernels, *self._files).result()
        memory = self._fresh.submit(measure_memory, workload, *self._files).result()
        needed = weight_bytes + memory["cache"]
        details = memory | {"weights": weight_bytes, "times_needed": memory["peak"] / needed}
        allocated = memory["after_loading"] + memory["buffers"] + memory["scratch"]
        for work, used in (("GPU memory", memory["peak"]), ("engines, tensors and scratch alone", allocated)):
            yield Row(f"{workload.name}, {work}", "weights plus cache", used / MIB, needed / MIB, "MiB", details)


def generation(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Prepares every side of every model at once, and times each model when it is ready."""
    threads = math.ceil((os.cpu_count() or 1) / 4)
    for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
        os.environ.setdefault(name, str(threads))
    with contextlib.ExitStack() as stack:
        comparisons = [Comparison(key, scratch, arguments, stack) for key in arguments.models]
        for call in (call for comparison in comparisons for call in comparison.peer_calls):
            call.result()
        by_future = {comparison.ready: comparison for comparison in comparisons}
        for future in as_completed(by_future):
            yield from by_future[future].rows()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--layers", type=int, help="fewer layers than the real models have, for a quick try")
    parser.add_argument("--no-peer", action="store_true", help="leave transformers out")
    parser.add_argument("--store", type=Path, help="an engine store to keep, so that a second run builds nothing")
    harness.main([generation], parser, "generation")
