"""Compares the int8 accuracy of trained models with onnxruntime's quantizer: python -m benchmarks.quantization

Every accuracy figure is simulated: the graph that TensorRT is given runs on onnxruntime's CPU provider, with rounding.
Both quantizers calibrate on the same 64 samples. The pipeline then meets its budget on the first 64 held-out samples,
and the figures come from the other 192, which neither has seen.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import itertools
import math
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization

from benchmarks import harness
from benchmarks.harness import Row
from benchmarks.trained import MODELS, SAMPLES, Trained
from pipeline import api
from pipeline.graph.edit import DT
from pipeline.graph.execution import cpu
from pipeline.graph.execution.cpu import Arrays
from pipeline.graph.files import load
from pipeline.graph.files.normalize import load_normalized
from pipeline.graph.precision import calibrate, mixed, quantize
from pipeline.graph.precision.simulate import simulation
from pipeline.graph.vision.boxes import Boxes
from pipeline.verify import metrics
from pipeline.verify.metrics.base import OutputSamples
from pipeline.verify.metrics.detections import CONFIDENT, DetectionMetric

_TO_VERIFY = 64
_PEER_METHODS = ("MinMax", "Percentile")
_LEAST_SCORE = 0.01


def _ours(model: Trained, scratch: Path, arguments: argparse.Namespace) -> tuple[Path, dict[str, Any]]:
    """Returns our graph, and what the run said of it. A run that does not pass ends the benchmark."""
    (verify := scratch / "verify").mkdir()
    for file in sorted(model.data("held_out").iterdir())[:_TO_VERIFY]:
        shutil.copy(file, verify)
    places = {"calibration.data": model.data("calibration"), "verify.data": verify, "engines_dir": scratch / "store"}
    overrides = [
        *model.overrides(),
        *(f"{key}={path.as_posix()}" for key, path in places.items()),
        *arguments.overrides,
    ]
    run = api.run("precision=int8", "stages=[parse,build,verify]", *overrides, folder=arguments.out / model.name)
    if run.exit_code:
        raise RuntimeError(f"{model.name} did not pass in int8: see {run.folder}")
    build, verified = run.record["stages"]["build"], run.record["stages"]["verify"]
    return Path(build["onnx"]), {
        "multiply_adds": build["multiply_adds"],
        "nodes_in_fp16": [name for repair in build.get("repairs") or () for name in repair["nodes"]],
        "verdict": verified["graph"]["summary"],
        "build": build["status"],
    }


class _Calibration:
    """Serves onnxruntime a few samples at a time, since it keeps every tensor of all that it gets."""

    def __init__(self, model: Trained) -> None:
        self._feeds = list(model.feeds("calibration", SAMPLES["calibration"]))
        self._next = iter(self._feeds)

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._next = iter(self._feeds[start_index:end_index])

    def get_next(self) -> Arrays | None:
        return next(self._next, None)


def _theirs(model: Trained, method: str, scratch: Path) -> Path:
    """Quantizes every product with onnxruntime, with the options that give a graph which TensorRT takes."""
    path, products = scratch / f"{method}.onnx", ["Conv", "Gemm", "MatMul"]
    options = {"ActivationSymmetric": True, "WeightSymmetric": True, "QuantizeBias": False}
    with contextlib.redirect_stdout(io.StringIO()):
        quantization.quantize_static(
            model.onnx,
            path,
            _Calibration(model),
            op_types_to_quantize=products,
            per_channel=True,
            calibrate_method=quantization.CalibrationMethod[method],
            extra_options=options | {"OpTypesToExcludeOutputQuantization": products, "CalibStridedMinMax": 4},
        )
    return path


def _answers(model: Trained, path: Path, answer: Callable[[Arrays], Any]) -> list[Any]:
    unseen = itertools.islice(model.feeds("held_out", SAMPLES["held_out"]), _TO_VERIFY, None)
    with cpu.open_model(simulation(load_normalized(path))) as run:
        return [answer(run(feeds)) for feeds in unseen]


def _share_row(title: str, facts: dict[str, Any], least: float) -> Row:
    share = 100 * facts["multiply_adds"].get("int8", 0)
    return Row(f"{title}, multiply-adds in int8 in the graph that passed", "the target", share, least, "%", facts)


def resnet50(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Compares top-1 agreement with the source model."""
    model = MODELS["resnet50"]
    graph, facts = _ours(model, scratch, arguments)
    yield _share_row("ResNet-50", facts, 80)

    def best_classes(path: Path) -> np.ndarray:
        return np.array(_answers(model, path, lambda outputs: outputs["logits"].argmax()))

    expected = best_classes(model.onnx)
    our_figure = float(np.mean(best_classes(graph) == expected))
    for method in arguments.peers:
        peer_figure = float(np.mean(best_classes(_theirs(model, method, scratch)) == expected))
        yield Row(
            "ResNet-50 int8, simulated top-1 agreement with the source",
            f"onnxruntime, {method}",
            our_figure,
            peer_figure,
            "",
        )


def yolov5n(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Compares the mAP against the source model's objects."""
    model = MODELS["yolov5n"]
    graph, facts = _ours(model, scratch, arguments)
    yield _share_row("YOLOv5n", facts, 70)
    with cpu.open_file(model.onnx) as run:
        feeds = next(model.feeds("calibration", 1))
        (measure,) = metrics.assign_metrics([OutputSamples(name, [array]) for name, array in run(feeds).items()], feeds)
    assert isinstance(measure, DetectionMetric)

    def objects(outputs: Arrays) -> Boxes:
        return measure.objects(next(measure.head.decode(outputs, _LEAST_SCORE)), _LEAST_SCORE)

    truth = [boxes.take(boxes.scores >= CONFIDENT) for boxes in _answers(model, model.onnx, objects)]
    our_figure = _mean_average_precision(truth, _answers(model, graph, objects))
    for method in arguments.peers:
        peer_figure = _mean_average_precision(truth, _answers(model, _theirs(model, method, scratch), objects))
        for name, figure in our_figure.items():
            work = f"YOLOv5n int8, simulated {name} on the source's {sum(map(len, truth))} detections"
            yield Row(work, f"onnxruntime, {method}", figure, peer_figure[name], "%")


def _mean_average_precision(truth: Sequence[Boxes], detected: Sequence[Boxes]) -> dict[str, float]:
    def indexed(images: Sequence[Boxes]) -> Any:
        rows = [
            {"image_id": index, "category_id": int(label), "score": float(score), "iscrowd": 0}
            | {"bbox": [*box[:2], *(box[2:] - box[:2])], "area": float(np.prod(box[2:] - box[:2]))}
            for index, boxes in enumerate(images)
            for box, score, label in zip(boxes.corners, boxes.scores, boxes.labels, strict=True)
        ]
        coco = import_module("pycocotools.coco").COCO()
        coco.dataset = {
            "images": [{"id": index} for index in range(len(images))],
            "categories": [{"id": label} for label in range(80)],
            "annotations": [row | {"id": number} for number, row in enumerate(rows, 1)],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        evaluation = import_module("pycocotools.cocoeval").COCOeval(indexed(truth), indexed(detected), "bbox")
        for step in (evaluation.evaluate, evaluation.accumulate, evaluation.summarize):
            step()
    return {"mAP at IoU 0.5": 100 * evaluation.stats[1], "mAP at IoU 0.5 to 0.95": 100 * evaluation.stats[0]}


def fusion(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Counts the fp16 elements between the layers that TensorRT-RTX logs as it builds, which needs no GPU."""
    trt, lines = import_module("tensorrt_rtx"), list[str]()
    logger = type("Logger", (trt.ILogger,), {"log": lambda self, severity, text: lines.extend(text.splitlines())})()

    def fp16_elements(model: ir.Model, calibrated: calibrate.CalibrationResult, *, placed: bool) -> int:
        quantize.quantize(
            model, quantize.quantizable(model, "int8", ()), "int8", calibrated, () if placed else {*model.graph}
        )
        mixed.narrow(model, DT.FLOAT16, {})
        load.save(model, path := scratch / "model.onnx")
        builder = trt.Builder(logger)
        network, config = builder.create_network(0), builder.create_builder_config()
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        lines.clear()
        parser = trt.OnnxParser(network, logger)
        if not (parser.parse_from_file(str(path)) and builder.build_serialized_network(network, config)):
            raise RuntimeError(f"it does not build: {lines[-5:]}")
        written = [line.partition("Outputs:")[2] for line in lines if line.startswith("Name:")]
        if not written:
            raise RuntimeError("TensorRT logged no layers")
        tensors = re.findall(r"Dimensions: \[([\d,]+)\].*?Datatype: (\w+)", "\n".join(written))
        return sum(math.prod(map(int, sizes.split(","))) for sizes, dtype in tensors if dtype == "Half")

    for trained in (MODELS["resnet50"], MODELS["yolov5n"]):
        model = quantize.prepared(load_normalized(trained.onnx))
        model.graph.inputs[0].shape = ir.Shape(trained.shape)
        batches = functools.partial(trained.feeds, "calibration", 8)
        calibrated = calibrate.calibrate(model, quantize.worth_calibrating(model), batches, "mse", 100)
        our_figure, plain = (fp16_elements(model.clone(), calibrated, placed=placed) / 1e6 for placed in (True, False))
        yield Row(
            f"{trained.name} int8, fp16 elements written between layers",
            "Q/DQ on products alone",
            our_figure,
            plain,
            "M",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="+", choices=_PEER_METHODS, default=_PEER_METHODS)
    parser.add_argument(
        "--overrides", nargs="+", default=[], help="for the pipeline, such as verify.min_agreement=0.99"
    )
    harness.main([resnet50, yolov5n, fusion], parser, "quantization")
