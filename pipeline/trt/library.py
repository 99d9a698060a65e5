"""Loads TensorRT, and holds every difference between TensorRT 10, 11 and TensorRT-RTX. Each is found by feature."""

from __future__ import annotations

import functools
import importlib
import logging
import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline.core import system
from pipeline.core.errors import InputError
from pipeline.trt.cuda import open_cuda

log = logging.getLogger(__name__)

# With no driver, every real error is followed by this unrelated one.
_NO_DRIVER_NOISE = re.compile(
    r"CUDA (?:initialization failure with )?error:? 35|driver version is insufficient", re.IGNORECASE
)
_SOURCE_LOCATION = re.compile(r"\s*In \S+ at \S+:\d+|\[\w+\.cpp::\S+\] ")
_DTYPE_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}

Level = Literal["error", "warning", "info", "verbose"]


@dataclass(frozen=True)
class LibrarySpec:
    """Says which library to load, and how."""

    backend: str
    device: int | None = None  # None where no GPU may be touched
    plugins: tuple[Path, ...] = ()
    verbose: bool = False
    cuda: str = "cuda-bindings"


def _import(backend: str) -> Any:
    try:
        return importlib.import_module(backend)
    except (ImportError, OSError) as error:
        raise InputError(f"{backend} cannot be loaded: {error}.", "run `python -m pipeline doctor`.") from error


class Library:
    """Wraps the loaded TensorRT module, with its logger and its recent messages."""

    def __init__(self, backend: str) -> None:
        self.trt = _import(backend)
        self.messages: deque[tuple[Level, str]] = deque(maxlen=2000)
        self.verbose = False
        self.plugins: set[Path] = set()
        self.logger = self._make_logger()  # a process keeps its first logger, so there is only ever one
        self.trt.init_libnvinfer_plugins(self.logger, "")

    def _make_logger(self) -> Any:
        trt, library = self.trt, self

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                level = severity.name.lower().removeprefix("internal_")
                if level != "verbose" or library.verbose:
                    log.info("[%s] [TRT] %s", level[0].upper(), message)
                if level != "verbose" or "timing cache entries" in message:
                    library.messages.append((level, message))

        return Logger()

    def logged(self, *levels: Level, containing: str = "") -> list[str]:
        """Returns the distinct messages that TensorRT logged since `messages` was last cleared."""
        messages = list(self.messages)  # a copy, since TensorRT logs from threads of its own
        matching = (text for level, text in messages if level in levels and containing in text)
        return list(dict.fromkeys(without_noise(text) for text in matching if not _NO_DRIVER_NOISE.search(text)))

    def last_errors(self) -> str:
        """Returns the last errors that TensorRT logged.

        TensorRT reports misuse by logging and returning None or False, so this is the only cause there is.
        """
        return " ".join(self.logged("error")[-3:])[:900] or "TensorRT gave no reason."

    def has(self, name: str) -> bool:
        """Returns whether this TensorRT has the attribute with this dotted name."""
        return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), self.trt) is not None

    @property
    def compiles_at_run_time(self) -> bool:
        """Returns whether this is TensorRT-RTX, which builds with no GPU and compiles kernels for each context."""
        return self.has("IRuntimeConfig.create_runtime_cache")

    def create_network(self, builder: Any) -> Any:
        """Creates a strongly typed network."""
        return builder.create_network(1 << int(self.trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))

    def dtype_name(self, dtype: Any) -> str:
        """Returns numpy's name for a TensorRT data type."""
        return _DTYPE_NAMES.get(dtype.name, dtype.name.lower())

    def scratch_bytes(self, engine: Any) -> int:
        """Returns the device memory that an execution context of this engine needs."""
        return (
            engine.device_memory_size_v2 if self.has("ICudaEngine.device_memory_size_v2") else engine.device_memory_size
        )

    def aliases(self, engine: Any, outputs: Iterable[str]) -> dict[str, str]:
        """Maps each output that the engine writes over an input, such as an updated KV cache, to that input."""
        if not self.has("ICudaEngine.get_aliased_input_tensor"):
            return {}
        return {output: name for output in outputs if (name := engine.get_aliased_input_tensor(output))}

    def set_scratch(self, context: Any, pointer: int, size_bytes: int) -> None:
        """Gives an execution context its device memory."""
        if self.has("IExecutionContext.set_device_memory"):
            context.set_device_memory(pointer, size_bytes)
        else:
            context.device_memory = pointer

    def runtime_config(self, engine: Any, *, specialize: bool) -> Any:
        """Returns what create_execution_context takes for a context whose device memory the caller provides.

        By default RTX compiles a shape's own kernels in the background, after a CUDA graph has frozen the slow ones.
        """
        user_managed = self.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        if not self.compiles_at_run_time:
            return user_managed
        config = engine.create_runtime_config()
        config.set_execution_context_allocation_strategy(user_managed)
        strategy = self.trt.DynamicShapesKernelSpecializationStrategy
        config.dynamic_shapes_kernel_specialization_strategy = strategy.EAGER if specialize else strategy.NONE
        return config

    def enum(self, kind: str, member: str, setting: str) -> Any:
        """Returns a member of an enum that not every release has.

        The setting is refused where it is missing.
        """
        if not self.has(f"{kind}.{member}"):
            known = [
                name.lower() for name in getattr(getattr(self.trt, kind, None), "__members__", {}) if name != "NONE"
            ]
            raise InputError(
                f"{self.trt.__name__} {self.trt.__version__} does not support {setting}.",
                "leave it out, or install a TensorRT that does."
                + (f" This one has: {', '.join(known)}." if known else ""),
            )
        return getattr(getattr(self.trt, kind), member)


_library = functools.cache(Library)


def load(target: LibrarySpec) -> Library:
    """Loads TensorRT and the plugin libraries once, selects the GPU, and clears the logged messages."""
    if target.device is not None:
        open_cuda(target.cuda, target.device).activate()
    library = _library(target.backend)
    library.verbose = target.verbose
    for plugin in (path for path in target.plugins if path not in library.plugins):
        try:
            system.load_library(plugin)  # enough for plugins that register themselves
        except OSError as error:
            raise InputError(
                f"the plugin library '{plugin}' does not load: {error}.", "check builder.plugins."
            ) from error
        library.trt.get_plugin_registry().load_library(str(plugin))  # for those that export getCreators
        library.plugins.add(plugin)
    library.messages.clear()
    return library


def version(backend: str) -> str:
    """Returns the version that the library itself reports."""
    return str(_import(backend).__version__)


def without_noise(message: str) -> str:
    """Removes from a message the places in TensorRT's source, and the driver's error where that was appended."""
    lines = (line for line in message.splitlines() if not _NO_DRIVER_NOISE.search(line))
    return _SOURCE_LOCATION.sub("", "\n".join(lines)).strip()
