"""Builds a plan. One path serves every back end, because precision is already in the graph."""

from __future__ import annotations

import contextlib
import importlib
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.config.builder import BuilderSettings
from pipeline.core import process
from pipeline.core.errors import BuildError, InputError, UnbuildableError
from pipeline.core.signature.shapes import Profile
from pipeline.trt import library, parser, timing_cache
from pipeline.trt.library import Library, LibrarySpec
from pipeline.trt.timing_cache import CacheLoad


@dataclass(frozen=True)
class BuildRequest:
    """Holds the graph, profiles and options of one build."""

    graph: Path
    plan: Path
    profiles: tuple[Profile, ...]
    options: BuilderSettings
    workspace_bytes: int | None = None
    tf32: bool = True
    caches: tuple[bytes, ...] | None = None  # None for no timing cache at all
    strict: bool = False


@dataclass(frozen=True)
class BuildReport:
    """Holds how long a build took, its warnings, and what became of its timing caches."""

    seconds: float
    warnings: list[str]
    cache: bytes | None = None
    cache_entries: int | None = None
    cache_grew: bool = False
    cache_loads: list[CacheLoad] = field(default_factory=list)  # one for each of the request's caches


@dataclass(frozen=True)
class BuildProgress:
    """Tells how far one phase of a build has come."""

    phase: str
    step: int
    steps: int


def build(target: LibrarySpec, request: BuildRequest) -> BuildReport:
    """Builds the plan file that the request describes."""
    lib = library.load(target)
    started = time.perf_counter()
    network = parser.open_network(lib, request.graph)
    if network.refusals:
        raise parser.refused(target.backend, network.refusals)
    warnings = lib.logged("warning")
    config = network.builder.create_builder_config()
    _configure(lib, config, request)
    if request.options.version_compatible and (libraries := network.parser.get_used_vc_plugin_libraries()):
        # The parser implements some operators as plugins, whose library a later TensorRT need not have.
        config.plugins_to_serialize = libraries
    _add_profiles(lib, network, config, request.profiles)
    monitor = config.progress_monitor = _monitor(lib)
    cache, cache_before = None, 0
    cache_loads: list[CacheLoad] = []
    if request.caches is not None:
        cache, cache_loads = timing_cache.combine(lib, config, request.caches)
        cache_before = len(bytes(cache.serialize()))
        if not config.set_timing_cache(cache, True):
            raise BuildError(f"TensorRT refused the timing cache: {lib.last_errors()}", "set timing_cache=null.")
    plan = network.builder.build_serialized_network(network.definition, config)
    del monitor
    _raise_for_failure(lib, target, request, built=plan is not None)
    with request.plan.open("wb") as file:
        file.write(plan)
    skipped = lib.logged("info", containing="sufficient workspace")
    seconds, warnings = time.perf_counter() - started, list(dict.fromkeys(warnings + lib.logged("warning") + skipped))
    if cache is None:
        return BuildReport(seconds, warnings)
    if ignored := [text for text in lib.logged("error", "warning", containing="will not be used") if "cache" in text]:
        cache_loads = [CacheLoad(False, reason=ignored[0])] * len(cache_loads)
    data = bytes(config.get_timing_cache().serialize())
    return BuildReport(
        seconds,
        warnings,
        cache=data,
        cache_entries=timing_cache.entry_count(lib, cache),
        cache_grew=len(data) > cache_before,
        cache_loads=cache_loads,
    )


def _configure(lib: Library, config: Any, request: BuildRequest) -> None:
    trt, options = lib.trt, request.options
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    for flag, enabled in (
        (trt.BuilderFlag.TF32, request.tf32),
        (trt.BuilderFlag.SPARSE_WEIGHTS, options.sparsity),
        (trt.BuilderFlag.VERSION_COMPATIBLE, options.version_compatible),
        (trt.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS, request.strict),
    ):
        config.set_flag(flag) if enabled else config.clear_flag(flag)
    if options.version_compatible:
        with contextlib.suppress(ImportError):  # pip puts the lean runtime where only this import finds it
            importlib.import_module(f"{trt.__name__}_lean_libs")
    if request.workspace_bytes is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, request.workspace_bytes)
    if options.optimization_level is not None:
        config.builder_optimization_level = options.optimization_level
    if options.aux_streams is not None:
        config.max_aux_streams = options.aux_streams
    if level := options.hardware_compatibility:
        setting = f"builder.hardware_compatibility={level}"
        config.hardware_compatibility_level = lib.enum("HardwareCompatibilityLevel", level.upper(), setting)
    if options.platform:
        config.runtime_platform = lib.enum("RuntimePlatform", "WINDOWS_AMD64", "builder.platform=windows")
    if options.compute_capabilities:
        members = {
            name: "CURRENT" if name == "current" else f"SM{name.replace('.', '')}"
            for name in options.compute_capabilities
        }
        targets = [
            lib.enum("ComputeCapability", member, f"compute capability {name}") for name, member in members.items()
        ]
        config.num_compute_capabilities = len(targets)
        if not all(config.set_compute_capability(capability, index) for index, capability in enumerate(targets)):
            raise InputError(f"TensorRT refused builder.compute_capabilities: {lib.last_errors()}", "leave it out.")


def _add_profiles(lib: Library, network: parser.Network, config: Any, profiles: tuple[Profile, ...]) -> None:
    flexible = [tensor for tensor in network.inputs if tensor.is_shape_tensor or -1 in tuple(tensor.shape)]
    for spans in profiles if flexible else ():
        profile = network.builder.create_optimization_profile()
        for tensor in flexible:
            span = spans[tensor.name]
            setter = profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape
            setter(tensor.name, list(span.min), list(span.opt), list(span.max))
        if config.add_optimization_profile(profile) < 0:
            raise InputError(f"TensorRT refused a profile: {lib.last_errors()}", "check shapes and model.profiles.")


def _monitor(lib: Library) -> Any:
    steps: dict[str, int] = {}

    class Monitor(lib.trt.IProgressMonitor):  # type: ignore[name-defined]
        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            steps[phase_name] = num_steps

        def phase_finish(self, phase_name: str) -> None:
            steps.pop(phase_name, None)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in list(steps)[:2]:  # deeper phases flicker past too fast to read
                process.emit(BuildProgress(phase_name, step + 1, steps[phase_name]))
            return True

    return Monitor()


def _raise_for_failure(lib: Library, target: LibrarySpec, request: BuildRequest, *, built: bool) -> None:
    # TensorRT only warns about a profile that the graph cannot meet, and the engine then fails when it runs.
    if unmet := lib.logged("error", "warning", containing="not self-consistent"):
        raise InputError(
            f"the graph cannot take every shape in the profile: {unmet[0][:400]}",
            "if a Reshape fixes the batch, export the model with -1 there; otherwise narrow the profile.",
        )
    if built:
        return
    errors = lib.last_errors()
    if missing := re.search(r"(\S+) has no runners that implement it", errors):
        raise parser.refused(target.backend, [_unimplemented(request.graph, missing[1])])
    if request.options.version_compatible and "lean" in errors:
        raise InputError(
            f"builder.version_compatible needs TensorRT's lean runtime, which this {target.backend} lacks.",
            "leave the setting out, or for classic TensorRT install tensorrt-lean-cu12 or tensorrt-lean-cu13, in the "
            "same version as TensorRT itself.",
        )
    message = f"TensorRT could not build the engine: {errors}"
    if request.strict:
        raise BuildError(
            message, "cache.strict=true fails on any timing-cache miss: build once without it to fill the cache."
        )
    if re.search(r"workspace|out of memory", errors, re.IGNORECASE):
        raise BuildError(message, "raise workspace=, or use smaller shapes.")
    fix = "the log has TensorRT's messages; builder.verbose=true adds more."
    if re.search(r"\b(int4|int8|i8|fp8|e4m3|bf16)", errors, re.IGNORECASE):
        fix = f"{target.backend} {lib.trt.__version__} may lack this precision here: upgrade it, or use precision=fp16."
    raise UnbuildableError(message, fix)


def _unimplemented(graph: Path, layer: str) -> parser.Refusal:
    """Returns a refusal for the node behind a layer, which TensorRT names after the node with a suffix."""
    import onnx

    nodes = [node for node in onnx.load(graph, load_external_data=False).graph.node if layer.startswith(node.name)]
    node = max(nodes, key=lambda candidate: len(candidate.name), default=onnx.NodeProto(name=layer, op_type="layer"))
    return parser.Refusal(node.name, node.op_type, "no kernel implements it")


def probe(target: LibrarySpec) -> str | None:
    """Returns why this library cannot run engines on the GPU, or None if it can.

    Found by building and loading a tiny one.
    """
    lib = library.load(target)
    trt = lib.trt
    try:
        builder = trt.Builder(lib.logger)
        network = lib.create_network(builder)
        layer = network.add_activation(network.add_input("x", trt.float32, (1, 8)), trt.ActivationType.RELU)
        network.mark_output(layer.get_output(0))
        plan = builder.build_serialized_network(network, builder.create_builder_config())
        runtime = trt.Runtime(lib.logger)
        engine = None if plan is None else runtime.deserialize_cuda_engine(plan)
        return None if engine is not None and engine.create_execution_context() is not None else lib.last_errors()
    except TypeError:  # what the bindings raise when a factory returns null
        return lib.last_errors()
