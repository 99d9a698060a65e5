"""A 720p frame to boxes: one engine, beside PyTorch around the plain engine. python -m benchmarks.frames --yolo FILE"""

from __future__ import annotations

import argparse
import collections
import functools
import importlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

import pipeline
from benchmarks import harness
from benchmarks.harness import Row, interleave, repeat
from pipeline.config.speed import BenchmarkSettings
from pipeline.core.overrides import override
from pipeline.runtime import timer

FRAME = ("model.preprocess.frame=720x1280", "model.preprocess.resize=letterbox")
NMS = "model.postprocess.nms=true"
BUILD = "stages=[parse,build]"
_CALLS = 100
_SURE = 0.3  # nearer to the threshold of 0.25, rounding may keep a box on one side only


def scene() -> np.ndarray:
    """Four of scikit-image's photographs in one frame."""
    frame, photos = Image.new("RGB", (1280, 720)), importlib.import_module("skimage.data")
    for index, name in enumerate(("astronaut", "chelsea", "coffee", "camera")):
        tile = ImageOps.pad(Image.fromarray(getattr(photos, name)()).convert("RGB"), (640, 360))
        frame.paste(tile, (640 * (index % 2), 360 * (index // 2)))
    return np.array(frame)[None]


class Torch:
    """All on the GPU, in buffers that are made once, with one copy each way and only the candidates decoded."""

    def __init__(self, infer: Callable[[Any, Any], object], stream: Any = None, device: str = "cuda") -> None:
        """`infer` reads the first tensor and fills the second."""
        import torch

        self.infer, self.stream, self.nms = infer, stream, importlib.import_module("torchvision.ops").batched_nms
        self.frame = torch.empty((1, 720, 1280, 3), dtype=torch.uint8, device=device)
        self.input = torch.full((1, 3, 640, 640), 114 / 255, dtype=torch.half, device=device)
        self.output = torch.empty((1, 25200, 85), dtype=torch.half, device=device)
        self.start, self.end = (torch.tensor(point * 2, device=device) for point in ([0.0, 280.0], [1280.0, 720.0]))

    def __call__(self, frame: np.ndarray) -> np.ndarray:
        """A row for each object: corners, score, label."""
        import torch

        with torch.cuda.stream(self.stream), torch.inference_mode():
            return self._detect(frame)

    def _detect(self, frame: np.ndarray) -> np.ndarray:
        import torch

        self.frame.copy_(torch.from_numpy(frame), non_blocking=True)
        small = torch.nn.functional.interpolate(self.frame.permute(0, 3, 1, 2).half(), (360, 640), mode="bilinear")
        torch.div(small, 255, out=self.input[:, :, 140:500])
        self.infer(self.input, self.output)
        rows = self.output[0][self.output[0, :, 4] > 0.25].float()
        scores, labels = (rows[:, 5:] * rows[:, 4:5]).max(dim=1)
        halves = rows[:, 2:4] / 2
        rows = torch.cat([rows[:, :2] - halves, rows[:, :2] + halves, scores[:, None], labels[:, None]], dim=1)
        rows = rows[scores > 0.25]
        rows = rows[self.nms(rows[:, :4], rows[:, 4], rows[:, 5], 0.45)[:300]]
        rows[:, :4] = torch.minimum((rows[:, :4] * 2 - self.start).relu_(), self.end)
        return rows.cpu().numpy()


def enqueuing(engine: pipeline.Engine) -> Callable[[Any, Any], object]:
    """TensorRT's own call on PyTorch's stream, as its samples and Ultralytics' back end make it."""
    import torch

    context, names = engine.session.engine.create_execution_context(), (*engine.inputs, *engine.outputs)

    def infer(*tensors: Any) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            context.set_tensor_address(name, tensor.data_ptr())
        if not context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("the plain engine did not run")

    return infer


def largest_gap_px(engine_outputs: dict[str, np.ndarray], peer_rows: np.ndarray) -> float:
    """Raises unless both sides found the same objects."""
    rows = np.column_stack(
        [engine_outputs[name][0, : engine_outputs["count"][0]] for name in ("boxes", "scores", "labels")]
    )
    gaps = [
        np.abs(other[other[:, 5] == row[5], :4] - row[:4]).max(axis=1).min(initial=np.inf)
        for one, other in ((rows, peer_rows), (peer_rows, rows))
        for row in one[one[:, 4] > _SURE]
    ]
    if not gaps or max(gaps) > 2:
        raise RuntimeError(f"the two sides do not give the same boxes:\n{rows}\n{peer_rows}")
    return float(max(gaps))


def _run(arguments: argparse.Namespace, name: str, *overrides: str) -> pipeline.Run:
    places = override("model.onnx", str(arguments.yolo)), override("engines_dir", str(arguments.out / "engines"))
    run = pipeline.run(*places, "precision=fp16", "require_gpu=true", *overrides, folder=arguments.out / name)
    if run.exit_code:
        raise RuntimeError(run.record["error"])
    return run


def _streamed(engine: pipeline.Engine, frame: np.ndarray) -> Callable[[], object]:
    return lambda: collections.deque(engine.stream(itertools.repeat(frame, _CALLS)), maxlen=0)


def boxes(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    np.save(data := scratch / "frame.npy", frame := scene())
    checked = override("verify.data", str(data)), "benchmark.duration_s=0.3"
    runs = _run(arguments, "whole", *FRAME, NMS, *checked), _run(arguments, "plain", BUILD)
    with pipeline.open_engine(runs[0].folder) as whole, pipeline.open_engine(runs[1].folder) as plain:
        yield from _compare(whole, plain, frame)


def _compare(whole: pipeline.Engine, plain: pipeline.Engine, frame: np.ndarray) -> Iterator[Row]:
    import torch

    (pinned,), (output,) = whole.pinned_inputs().values(), plain.outputs
    pinned[...] = frame
    peers = {
        # TensorRT synchronizes on the default stream, so this one has its own.
        "PyTorch on the GPU around the plain engine": Torch(enqueuing(plain), torch.cuda.Stream()),
        "PyTorch around the plain engine in a CUDA graph of ours": Torch(lambda x, y: plain(x, out={output: y})),
    }
    torch.cuda.synchronize()
    details = {
        "objects": int(whole(frame)["count"][0]),
        "largest_gap_px": max(largest_gap_px(whole(frame), peer(frame)) for peer in peers.values()),
    }
    calls: dict[str, Callable[[np.ndarray], object]] = {"single call": whole, **peers}
    for memory, array in (("ordinary", frame), ("pinned", pinned)):
        turns = {name: repeat(functools.partial(call, array), _CALLS) for name, call in calls.items()}
        ms = interleave({**turns, "streamed": _streamed(whole, array)}, _CALLS, rounds=5)
        for way, peer in itertools.product(("single call", "streamed"), peers):
            yield Row(f"720p frame in {memory} memory to boxes, {way}", peer, ms[way], ms[peer], details=details)


def settings(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Times what each part adds to the GPU's work on an ordinary frame."""

    def compute_ms(location: Path, frame: np.ndarray | float) -> float:
        with pipeline.open_engine(location, cache=arguments.out / "engines" / "caches") as engine:
            feeds = engine.pinned_inputs()
            for array in feeds.values():
                array[...] = frame
            timing = timer.measure(engine, feeds, BenchmarkSettings(duration_s=0.3, warmup_ms=50))
        return float(np.median(timing.column("compute_ms")))

    plain_ms = compute_ms(_run(arguments, "plain", BUILD).folder, 0.5)
    frames_ms = compute_ms(_run(arguments, "frames", BUILD, *FRAME).folder, scene())
    yield Row("YOLOv5n compute, frames in", "the plain engine", frames_ms, plain_ms)
    built = _run(arguments, "boxes", BUILD, *FRAME, NMS).record["stages"]["build"]
    for work, plan in (("uncrowded", built["uncrowded"]["engine"]), ("crowded", built["engine"])):
        yield Row(f"YOLOv5n compute, {work} frames to boxes", "frames in", compute_ms(Path(plan), scene()), frames_ms)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--yolo", type=Path, required=True, help="YOLOv5n as an fp16 ONNX file, from Ultralytics' v7.0 release"
    )
    harness.main([boxes, settings], parser, "frames")
