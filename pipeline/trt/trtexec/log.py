"""Reads trtexec's and TensorRT's logs, versions 7 to 11, whole or in part, a line at a time."""

from __future__ import annotations

import re
from pathlib import Path

from pipeline.core import files
from pipeline.core.units import MIB, parse_shape
from pipeline.trt.trtexec import failure
from pipeline.trt.trtexec.observed import TrtexecResults, steady_variation

_LONGEST_LINE = 1 << 16
_LONGEST_ERROR = 2000
_NUMBER = r"(\d+(?:\.\d+)?(?:e[-+]?\d+)?)"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# What pasting and loggers put before a message: quote marks, a time, a severity.
_PREFIX = re.compile(
    r"^[\s>#]*(?:\[(?:[\d/:. -]{3,}|[IWEVF]|TRT|TensorRT|TensorRT-RTX)\]\s?)*(?:(?:INFO|WARNING|ERROR): )?"
)
_ERROR = re.compile(r"\[[EF]\] |\[TensorRT\] (?:INTERNAL )?ERROR: |Error Code \d+: |^Cuda failure: ")
_TIME_NAMES = {
    "Latency": "latency",
    "Host Latency": "latency",
    "Enqueue Time": "enqueue",
    "H2D Latency": "copy_in",
    "D2H Latency": "copy_out",
    "GPU Compute Time": "compute",
    "GPU Compute": "compute",
}
_GPU_FIELDS = {
    "SMs": ("multiprocessors", 1),
    "Memory Bus Width": ("bus_width_bits", 1),
    "Compute Clock Rate": ("clock_mhz", 1000),
    "Memory Clock Rate": ("memory_clock_mhz", 1000),
}
_ROW_NAME_LAST = re.compile(rf"^{_NUMBER}\s+{_NUMBER}\s+{_NUMBER}\s+{_NUMBER}\s+(\S.*)$")


def read(path: Path, observed: TrtexecResults) -> None:
    """Reads a log into `observed`."""
    reader = _Reader(observed)
    with files.open_text(path) as file:
        while line := file.readline(_LONGEST_LINE):
            if "[V] " not in line[:48] or "cratch requested" in line:
                reader.read(line)
    observed.failures += reader.finder.failures(built=reader.built, timed=bool(observed.times_ms or observed.layer_ms))


class _Reader:
    def __init__(self, observed: TrtexecResults) -> None:
        self.observed = observed
        self.section: str | None = None  # version 7 prints a heading, then one statistic a line
        self.columns: int | None = None  # inside a profile table: how many numbers follow a row's name; 0 if they lead
        self.iterations = 0
        self.tf32 = True
        self.built = False
        self.finder = failure.FailureFinder()

    def read(self, raw: str) -> None:
        line = _COLOUR.sub("", raw)
        text = _PREFIX.sub("", line, count=1).strip()
        self.finder.read(text[:_LONGEST_ERROR], is_error=bool(_ERROR.search(line[:200])))
        if self.columns is not None and self._profile_row(text):
            return
        self.observed.count_message(text)
        key, _, value = text.partition(": ")
        key = key.removeprefix("Application ")
        if not (self._time(key.rstrip(":"), value) or self._device(key, value) or self._option(key, value)):
            self._other(text)

    def _time(self, key: str, value: str) -> bool:
        times = self.observed.times_ms
        if key in _TIME_NAMES:
            self.section = None if value else _TIME_NAMES[key]
            if median := re.search(rf"median = {_NUMBER}", value):
                times[_TIME_NAMES[key]] = float(median[1])
                if _TIME_NAMES[key] == "compute" and (p90 := re.search(rf"percentile\(90%\) = {_NUMBER}", value)):
                    self.observed.variation = steady_variation(float(median[1]), float(p90[1]))
        elif key in ("mean", "median") and self.section and (number := re.match(_NUMBER, value)):
            times[self.section] = float(number[1])  # the median comes later, where there is one
        else:
            return False
        return True

    def _device(self, key: str, value: str) -> bool:
        gpu = self.observed.gpu
        if key == "Selected Device":
            gpu.name = value
        elif key == "Compute Capability" and re.fullmatch(r"\d+\.\d", value):
            gpu.compute_capability = value
        elif key in _GPU_FIELDS and (number := re.match(_NUMBER, value)):
            name, factor = _GPU_FIELDS[key]
            setattr(gpu, name, float(number[1]) * factor)
        else:
            return False
        return True

    def _option(self, key: str, value: str) -> bool:
        observed = self.observed
        if key == "Model":
            observed.model = value
            observed.os = "windows" if re.match(r"[A-Za-z]:[\\/]|\.\\", value) else observed.os
        elif key == "Precision":
            self._precision(value.lower())
        elif key in ("Workspace", "Memory Pools"):
            if size := re.match(rf"(?:workspace: )?{_NUMBER} Mi?B", value):
                observed.workspace_bytes = int(float(size[1]) * MIB)
        elif key == "Builder Optimization Level" and value.isdecimal():
            observed.optimization_level = int(value[:3])
        elif key == "CUDA Graph":
            observed.cuda_graph = value.startswith("Enabled")
        elif key == "timingCacheMode":
            observed.timing_cache = True if value == "global" else None
        elif key == "TensorRT version":
            observed.tensorrt = _version(value) if value.isdigit() else value
        elif key.startswith(("Input build shape", "Input inference shape")):
            self._shapes("build" in key, value)
        else:
            return False
        return True

    def _precision(self, words: str) -> None:
        named = [name for name in ("int8", "fp8", "fp16", "bf16") if name in words]
        if named or words.startswith("fp32"):
            self.observed.precision = named[0] if named else "tf32" if self.tf32 else "fp32"

    def _shapes(self, at_build: bool, value: str) -> None:
        name, _, sizes = value.rpartition("=")
        if name and re.fullmatch(r"\d{1,9}(?:[x+]\d{1,9})*", sizes):
            corners = sizes.split("+")
            shape = parse_shape(corners[len(corners) // 2])
            (self.observed.opt_shapes if at_build else self.observed.shapes)[name] = shape
            if not at_build:
                self.observed.batch = shape[0]

    def _other(self, text: str) -> None:
        observed = self.observed
        if re.search(r"trtexec|tensorrt_rtx", text) and " --" in text:
            observed.os = "windows" if re.search(r"\.exe\b|[A-Za-z]:\\", text) else observed.os
            observed.backend = "tensorrt_rtx" if re.search(r"TensorRT-RTX|tensorrt_rtx", text) else observed.backend
            self.tf32 = "--noTF32" not in text
            self._precision(" ".join(re.findall(r"--(fp16|bf16|int8|fp8)\b", text.replace("--best", "--int8"))))
            observed.cuda_graph = True if "--useCudaGraph" in text else observed.cuda_graph
            if version := re.search(r"TensorRT(?:-RTX)? v(\d{4,6})", text):
                observed.tensorrt = _version(version[1])
        elif built := re.search(
            rf"(?:Engine built|Engine generation completed|Finished engine building) in {_NUMBER} sec", text
        ):
            observed.build_s, self.built = float(built[1]), True
        elif text.startswith("Engine deserialized in"):
            self.built = True
        elif unsteady := re.search(rf"coefficient of variance = {_NUMBER}%", text):
            observed.variation = float(unsteady[1]) / 100 if observed.variation is None else observed.variation
        elif profiled := re.match(r"=== Profile \((\d+) iterations", text):
            self.iterations = int(profiled[1])
        elif text.startswith("Time(ms)") and text.endswith("Layer"):
            self.columns = 0
        elif text.startswith("Layer") and "Time (ms)" in text:
            self.columns = 4 if "Median" in text else 3

    def _profile_row(self, text: str) -> bool:
        if self.columns:
            name, *numbers = text.rsplit(None, self.columns) or [""]
            if len(numbers) < self.columns or not all(re.fullmatch(_NUMBER, number) for number in numbers):
                return False
        elif match := _ROW_NAME_LAST.match(text):
            *numbers, name = match.groups()
        else:
            return False
        if name == "Total":
            self.columns = None
        elif self.columns == 3 and self.iterations:  # these versions round averages to two places, but not totals
            self.observed.layer_ms[name] = float(numbers[0]) / self.iterations
        else:
            self.observed.layer_ms[name] = float(numbers[-2])
        return True


def _version(digits: str) -> str:
    """Formats TensorRT's version number: 8203 is 8.2.3, and 101601 is 10.16.1."""
    number = int(digits)
    parts = (
        (number // 1000, number // 100 % 10, number % 100)
        if number < 10_000
        else (number // 10_000, number // 100 % 100, number % 100)
    )
    return ".".join(map(str, parts))
