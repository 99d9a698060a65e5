"""Runs the engine in this folder with TensorRT, cuda-bindings and numpy alone.

    python infer.py [inputs.npz] [outputs.npz]

With no inputs it runs on ones. From Python, `Engine()` takes and returns a dict of arrays. export.json lists the names,
types and shapes, how to prepare an image, what the outputs mean, and the packages to install.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver

FOLDER = Path(__file__).resolve().parent
DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "uint16"}  # numpy has no bfloat16, so we handle its bits
LIMITS = {  # the bits of a detector's output `limited`
    1: "faint objects may be missing (raise model.postprocess.max_candidates or score)",
    2: "some overlapping boxes are not resolved (raise model.postprocess.rounds)",
    4: "there are more objects than rows (raise model.postprocess.max_detections)",
}


def cuda(result: tuple[Any, ...]) -> Any:
    """Returns the value of a CUDA driver call, and raises if it failed."""
    if result[0]:
        raise RuntimeError(f"CUDA failed with {result[0].name}.")
    return result[-1]


def start_cuda() -> None:
    """Loads the NVIDIA driver, and raises with a fix if there is none, or if it finds no GPU."""
    fix = "Run this on a host with an NVIDIA GPU and its driver; start a container with --gpus all."
    try:
        status = driver.cuInit(0)[0]
    except (OSError, RuntimeError) as error:
        raise RuntimeError(f"the NVIDIA driver could not be loaded. {fix}") from error
    if status:
        raise RuntimeError(f"the NVIDIA driver did not start ({status.name}). {fix}")


def need(value: Any, action: str) -> Any:
    """Returns the result of a TensorRT call, and raises on None or False, by which it reports a failure."""
    if value is None or value is False:
        raise RuntimeError(f"TensorRT could not {action}.")
    return value


def warn_of_limits(outputs: dict[str, np.ndarray]) -> None:
    """Warns if the engine suppresses a detector's boxes, and says that its list for some frame is not exact."""
    if outputs.keys() >= {"boxes", "scores", "labels", "count", "limited"} and outputs["limited"].any():
        reasons = "; ".join(text for bit, text in LIMITS.items() if (outputs["limited"].astype(int) & bit).any())
        text = f"suppression reached a limit, so {reasons}. The output `limited` says on which frames."
        warnings.warn(text, RuntimeWarning, stacklevel=3)


def logger(trt: Any) -> Any:
    """Returns a TensorRT logger that prints warnings and errors."""

    class Logger(trt.ILogger):
        def log(self, severity: Any, message: str) -> None:
            if severity.name not in ("INFO", "VERBOSE"):
                print(f"TensorRT: {message}", file=sys.stderr)

    return Logger()


class Engine:
    """Runs the engine, from one thread. Its GPU memory is kept from call to call, until the process ends."""

    def __init__(self, folder: Path = FOLDER, device: int = 0, part: str | None = None) -> None:
        manifest = json.loads((folder / "export.json").read_bytes())
        self.manifest = manifest["parts"][part] if part else manifest
        runtime = self.manifest["runtime"]
        start_cuda()
        cuda(driver.cuCtxSetCurrent(cuda(driver.cuDevicePrimaryCtxRetain(cuda(driver.cuDeviceGet(device))))))
        self.stream = int(cuda(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self.trt = trt = importlib.import_module(runtime["backend"])
        self.logger = logger(trt)
        trt.init_libnvinfer_plugins(self.logger, "")
        for name in runtime["plugins"]:
            ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL, winmode=0)
            trt.get_plugin_registry().load_library(str(folder / name))
        self.runtime = trt.Runtime(self.logger)
        self.runtime.engine_host_code_allowed = self.manifest["runs_on"]["later_tensorrt"]
        with open(folder / runtime["plan"], "rb") as file:
            file.seek(runtime["plan_offset"])
            self.engine = need(self.runtime.deserialize_cuda_engine(file.read()), "load the plan on this GPU")
        self.context = need(self._context(folder / runtime["cache"]), "create an execution context")
        names = [self.engine.get_tensor_name(index) for index in range(self.engine.num_io_tensors)]
        self.inputs = [name for name in names if self.engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT]
        self.outputs = [name for name in names if name not in self.inputs]
        self.types = {name: self.engine.get_tensor_dtype(name).name for name in names}
        self.on_host = {name for name in names if self.engine.get_tensor_location(name) == trt.TensorLocation.HOST}
        aliased = getattr(self.engine, "get_aliased_input_tensor", lambda name: None)
        self.buffer_of = {name: aliased(name) or name for name in self.outputs}  # an updated cache overwrites its input
        self.memory: dict[str, tuple[int, int]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.arrays: dict[str, np.ndarray] = {}  # the inputs of the last run
        self.profile, self.allocator = 0, self._allocator()

    def _context(self, caches: Path) -> Any:
        if self.manifest["runtime"]["backend"] == "tensorrt":
            return self.engine.create_execution_context()
        self.config = self.engine.create_runtime_config()  # TensorRT-RTX compiles kernels now, unless they are cached
        self.cache = self.config.create_runtime_cache()
        scope = self.manifest["runtime"]["sha256"][:20]
        any(self.cache.deserialize(path.read_bytes()) for path in caches.glob(f"runtime/{scope}/*.cache"))
        self.config.set_runtime_cache(self.cache)
        return self.engine.create_execution_context(self.config)

    def _allocator(self) -> Any:
        """Returns an allocator for outputs whose size is known only while the engine runs."""
        reserve, shapes = self._reserve, self.shapes

        class Allocator(self.trt.IOutputAllocator):  # type: ignore[name-defined]
            def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
                return reserve(name, size)

            def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
                return reserve(name, size)

            def notify_shape(self, name: str, shape: Any) -> None:
                shapes[name] = tuple(shape)

        return Allocator()

    def _reserve(self, name: str, size_bytes: int) -> int:
        if name in self.memory and self.memory[name][1] < size_bytes:
            cuda(driver.cuMemFree(self.memory.pop(name)[0]))
        if name not in self.memory:
            self.memory[name] = int(cuda(driver.cuMemAlloc(max(size_bytes, 1)))), size_bytes
        return self.memory[name][0]

    def _dtype(self, name: str) -> np.dtype:
        return np.dtype(DTYPES.get(self.types[name], self.types[name].lower()))

    def _typed(self, name: str, values: Any) -> np.ndarray:
        if self.types[name] == "BF16":
            values = (np.asarray(values, np.float32).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)
        return np.asarray(values, self._dtype(name), order="C")

    def profile_for(self, arrays: dict[str, Any]) -> int | None:
        """Returns the first optimization profile that allows these inputs, or None."""
        sizes = {name: np.ravel(array) if name in self.on_host else np.shape(array) for name, array in arrays.items()}
        for index, profile in enumerate(self.manifest["profiles"]):
            if all(
                len(sizes[name]) == len(span["min"])
                and all(
                    low <= size <= high for low, size, high in zip(span["min"], sizes[name], span["max"], strict=True)
                )
                for name, span in profile.items()
            ):
                return index
        return None

    def _select_profile(self, arrays: dict[str, np.ndarray]) -> None:
        if (index := self.profile_for(arrays)) is None:
            sizes = {name: array.tolist() if name in self.on_host else array.shape for name, array in arrays.items()}
            raise ValueError(f"the engine does not take {sizes}; see the profiles in export.json.")
        if index != self.profile:
            need(self.context.set_optimization_profile_async(index, self.stream), "select a profile")
        self.profile = index

    def __call__(self, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
        if set(inputs) != set(self.inputs):
            raise ValueError(f"the engine takes {self.inputs}, not {list(inputs)}.")
        outputs = self.run(inputs, self.outputs)
        warn_of_limits(outputs)
        return outputs

    def run(self, changed: dict[str, Any], wanted: list[str]) -> dict[str, np.ndarray]:
        """Runs once, and returns the wanted outputs. Within one profile, inputs that are left out stay on the GPU."""
        context, arrays = self.context, {name: self._typed(name, values) for name, values in changed.items()}
        self._select_profile(self.arrays | arrays)
        self.arrays |= arrays
        for name, array in arrays.items():
            if -1 in tuple(self.engine.get_tensor_shape(name)):
                need(context.set_input_shape(name, array.shape), f"set the shape of '{name}'")
            self._bind(name, array)
            if name not in self.on_host and array.size:
                cuda(driver.cuMemcpyHtoDAsync(self.memory[name][0], array.ctypes.data, array.nbytes, self.stream))
        for name in self.outputs:
            if -1 in (shape := tuple(context.get_tensor_shape(name))):
                context.set_output_allocator(name, self.allocator)
            else:
                arrays[name] = np.empty(shape, self._dtype(name))
                self._bind(name, arrays[name])
        need(context.execute_async_v3(self.stream), "run the engine")
        cuda(driver.cuStreamSynchronize(self.stream))
        return {name: self._fetch(name, arrays.get(name)) for name in wanted}

    def _bind(self, name: str, array: np.ndarray) -> None:
        pointer = (
            array.ctypes.data if name in self.on_host else self._reserve(self.buffer_of.get(name, name), array.nbytes)
        )
        need(self.context.set_tensor_address(name, pointer), f"bind '{name}'")

    def _fetch(self, name: str, array: np.ndarray | None) -> np.ndarray:
        array = np.empty(self.shapes[name], self._dtype(name)) if array is None else array
        if name not in self.on_host and array.size:
            cuda(driver.cuMemcpyDtoH(array.ctypes.data, self.memory[self.buffer_of[name]][0], array.nbytes))
        return (array.astype(np.uint32) << np.uint32(16)).view(np.float32) if self.types[name] == "BF16" else array

    def ones(self) -> dict[str, np.ndarray]:
        """Returns inputs at the first profile's opt. A shape tensor's profile holds its values."""
        opt = {name: span["opt"] for name, span in self.manifest["profiles"][0].items()}
        return {
            name: np.reshape(opt[name], tuple(self.engine.get_tensor_shape(name)))
            if name in self.on_host
            else np.ones(opt[name])
            for name in self.inputs
        }


def run_command(model_class: Any, shows_values: bool = False) -> None:
    """Runs a model on the file that the command line names, or on ones, and prints and saves its outputs."""
    try:
        model = model_class()
        outputs = model(dict(np.load(sys.argv[1])) if len(sys.argv) > 1 else model.ones())
        for name, value in outputs.items():
            array = value if isinstance(value, np.ndarray) else np.fromiter(value, object)  # onnxruntime has lists too
            print(name, array.dtype, array.shape, *([array.tolist()] if shows_values else []))
            outputs[name] = array
        if len(sys.argv) > 2:
            np.savez(sys.argv[2], **outputs)
    except (OSError, ImportError, RuntimeError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    run_command(Engine)
