"""What the build stage records."""

from __future__ import annotations

from msgspec import Struct

from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Profile


class EngineCacheKey(Struct, frozen=True, omit_defaults=True):
    """Everything that affects a plan, and no path. Defaults are left out of its key, so a new field changes none."""

    backend: str
    tensorrt: str
    graph: str
    profiles: str
    tf32: bool
    workspace: int | None = None
    plugins: tuple[str, ...] | None = None  # their checksums
    optimization_level: int | None = None
    aux_streams: int | None = None
    sparsity: bool = False
    hardware_compatibility: str | None = None
    version_compatible: bool = False
    compute_capabilities: tuple[str, ...] | None = None
    os: str | None = None
    machine: str | None = None
    cuda: int | None = None
    gpu: str | None = None
    has_parser_plugins: bool = False  # serialized into a version-compatible plan


class KeptNode(Struct, frozen=True):
    node: str
    op: str
    reason: str


class AlteredConstants(Struct, frozen=True):
    became_zero: int
    became_infinite: int


class AvoidedFault(Struct, frozen=True):
    """A known fault of TensorRT's, and the nodes that were given another form because of it."""

    fault: str
    nodes: tuple[str, ...]
    becomes: str  # completes "they were replaced by ..."


class Conversion(Struct, frozen=True):
    """What a change of precision did. These are fields of `BuildFacts` too."""

    kept_fp32: tuple[KeptNode, ...] | None = None
    ranges_from: str | None = None
    constants: AlteredConstants | None = None  # None where nothing was narrowed
    quantized: tuple[str, ...] | None = None
    avoided_faults: tuple[AvoidedFault, ...] | None = None
    weights: dict[str, float] | None = None  # the share in each type, where weights alone are quantized


class BuiltOn(Struct, frozen=True):
    host: str
    os: str
    created: str


class Workaround(Struct, frozen=True):
    """An exact rewrite, or "lowering", that gets round a fault of TensorRT's at this node, seen on this GPU."""

    rewrite: str
    node: str
    op: str
    gpu: str


class Repair(Struct, frozen=True):
    """Nodes that the run gave more precision, how to ask for that, and what went wrong without it."""

    setting: str
    nodes: tuple[str, ...]
    override: str
    command: str
    failure: str


class UncrowdedEngine(Struct, frozen=True):
    """Names a detector's second engine, which is quicker on uncrowded frames, and its graph."""

    onnx: str | None  # None if it came with an export
    engine: str
    engine_sha256: str
    engine_bytes: int = 0


class BuildFacts(Struct, frozen=True, omit_defaults=True):
    precision: str
    onnx: str | None  # None for a plan from another tool
    engine: str | None
    reused: bool
    # The graph
    inputs: tuple[TensorInfo, ...] | None = None
    outputs: tuple[TensorInfo, ...] | None = None
    flops: int | None = None
    multiply_adds: dict[str, float] | None = None
    gpu_share: float | None = None  # of a model in several parts: the share of its multiply-adds that engines do
    kept_fp32: tuple[KeptNode, ...] | None = None
    ranges_from: str | None = None
    constants: AlteredConstants | None = None
    quantized: tuple[str, ...] | None = None
    weights: dict[str, float] | None = None
    avoided_faults: tuple[AvoidedFault, ...] | None = None  # None in a record from before faults were avoided
    rewrites: tuple[str, ...] | None = None
    forms: tuple[str, ...] | None = None  # each as SITE:FORM
    workarounds: tuple[Workaround, ...] | None = None
    repairs: tuple[Repair, ...] | None = None
    # The engine
    engine_bytes: int | None = None
    engine_sha256: str | None = None
    built_on: BuiltOn | None = None
    build_s: float | None = None
    recipe: EngineCacheKey | None = None
    profiles: tuple[Profile, ...] | None = None
    warnings: tuple[str, ...] | None = None
    miss: str | None = None
    timing_cache: TimingCacheUse | None = None
    uncrowded: UncrowdedEngine | None = None


class OfferedCache(Struct, frozen=True):
    """Records a timing cache that was offered to a build, and whether TensorRT took it."""

    path: str
    origin: dict[str, str | None]
    borrowed: bool
    taken: bool
    entries: int | None
    reason: str


class TimingCacheUse(Struct, frozen=True):
    """Records how a build used timing caches."""

    summary: str
    enabled: bool
    offered: tuple[OfferedCache, ...] | None = None  # None where no timing cache is used
    entries: int | None = None
    cold_s: float | None = None
    saved: str | None = None


class RuntimeCacheUse(Struct, frozen=True, omit_defaults=True):
    """Records how a load used a runtime cache."""

    summary: str
    taken: bool
    context_s: float | None
    saved: str | None
    offered: str | None = None
    origin: dict[str, str | None] | None = None
    cold_s: float | None = None
