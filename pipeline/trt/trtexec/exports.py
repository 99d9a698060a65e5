"""Reads what trtexec's --exportProfile, --exportTimes and --exportLayerInfo write."""

from __future__ import annotations

import json
import math
import re
import statistics
from pathlib import Path
from typing import Any

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.trt.trtexec.observed import LayerInfo, TrtexecResults, steady_variation

Json = dict[str, Any]
# TensorRT 7 calls the copies `in` and `out`.
_TIMES = {"h2dMs": "copy_in", "inMs": "copy_in", "computeMs": "compute", "d2hMs": "copy_out", "outMs": "copy_out"}
_TYPES = {"bf16|bfloat": "bf16", "fp16|half": "fp16", "int8": "int8", "fp8": "fp8", "fp32|float": "fp32"}
_ITEM_BYTES: dict[str | None, int] = {"bf16": 2, "fp16": 2, "int8": 1, "fp8": 1}
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\]\w*(?=[\x1e\x1f]|\[ONNX|$)")  # a pass may add a suffix


def is_json(path: Path) -> bool:
    """Tells a JSON export from a log by its first characters."""
    with files.open_text(path) as file:
        return bool(re.match(r'\s*(\{\s*["}]|\[\s*[{\]])', file.read(4096)))


def read(path: Path, observed: TrtexecResults) -> None:
    """Reads one of trtexec's JSON exports into `observed`."""
    with files.open_text(path) as file:
        try:
            data = json.load(file, strict=False)  # TensorRT leaves control characters in strings
        except (ValueError, RecursionError) as error:
            raise InputError(f"'{path}' is not valid JSON: {error}.", "export or copy the file again.") from error
    add(data, path, observed)


def add(data: Any, path: Path, observed: TrtexecResults) -> None:
    """Adds a parsed export to `observed`. Its content shows which of the three kinds it is."""
    try:
        if isinstance(data, dict):
            # An engine built without detailed profiling lists only names.
            layers = ({"Name": layer} if isinstance(layer, str) else layer for layer in data["Layers"])
            observed.layer_info = {str(layer.get("Name")): _layer(layer) for layer in layers}
        elif data and "computeMs" in data[0]:
            _add_times(data, observed)
        else:
            observed.layer_ms = {}
            for row in (row for row in data if set(row) != {"count"}):
                ms = float(row["medianMs"] if "medianMs" in row else row["averageMs"])
                observed.layer_ms[str(row["name"])] = observed.layer_ms.get(str(row["name"]), 0) + ms
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"'{path}' is JSON, but not one of trtexec's exports.",
            "give a file from --exportProfile, --exportTimes or --exportLayerInfo.",
        ) from error


def _add_times(rows: list[Json], observed: TrtexecResults) -> None:
    for key, name in (_TIMES | {"latencyMs": "latency"}).items():
        if key in rows[0]:
            observed.times_ms[name] = statistics.median(float(row[key]) for row in rows)
    if "startEnqMs" in rows[0]:
        observed.times_ms["enqueue"] = statistics.median(row["endEnqMs"] - row["startEnqMs"] for row in rows)
    compute = sorted(float(row["computeMs"]) for row in rows)
    observed.variation = steady_variation(observed.times_ms["compute"], compute[9 * len(compute) // 10])


def _precision(tensor: Json) -> str | None:
    words = str(tensor.get("Format/Datatype") or tensor.get("Datatype") or tensor.get("Type") or "").lower()
    return next((name for pattern, name in _TYPES.items() if re.search(pattern, words)), None)


def _layer(info: Json) -> LayerInfo:
    inputs, outputs, weights = info.get("Inputs") or [], info.get("Outputs") or [], info.get("Weights") or {}
    kind = str(info.get("ParameterType") or info.get("LayerType") or "")
    shapes = [[int(size) for size in tensor.get("Dimensions") or ()] for tensor in (*inputs, *outputs)]
    types = [_precision(tensor) for tensor in (weights, *inputs, *outputs)]
    flops, traffic_bytes, channels = 0, 0, None
    if inputs and outputs and all(size >= 0 for shape in shapes for size in shape):
        counts = [int(weights.get("Count", 0)), *map(math.prod, shapes)]
        traffic_bytes = sum(count * _ITEM_BYTES.get(name, 4) for count, name in zip(counts, types, strict=True))
        if kind in ("Convolution", "Deconvolution") and min(len(shapes[0]), len(shapes[-1])) > 2:
            grid = shapes[-1] if kind == "Convolution" else shapes[0]
            flops = 2 * counts[0] * grid[0] * math.prod(grid[2:])
            channels = (shapes[0][1], shapes[-1][1]) if info.get("Groups", 1) == 1 else None
    nodes = tuple(dict.fromkeys(_ONNX_NODE.findall(str(info.get("Metadata", "")))))
    precision = next(filter(None, types), None)
    return LayerInfo(
        kind=kind,
        tactic=str(info.get("TacticName", "")),
        nodes=nodes,
        precision=precision,
        flops=flops,
        traffic_bytes=traffic_bytes,
        channels=channels,
    )
