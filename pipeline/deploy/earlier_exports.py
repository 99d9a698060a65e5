"""Checks exports from before `REVISION`, when the pipeline built some models wrongly and recorded less.

Such an export stays current unless one of the corrections since then applies to it.
"""

from __future__ import annotations

import functools
import operator
import os
from collections.abc import Iterator
from pathlib import Path

from pipeline.cache.entries import Store
from pipeline.config.postprocess import PostprocessSettings
from pipeline.config.precision import CALIBRATED
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.overrides import Values
from pipeline.core.record.export_manifest import ExportManifest
from pipeline.sources import model_file, model_storage
from pipeline.trt.capabilities import CLASSIC

# Raise it with each correction that makes some earlier exports wrong, and add the test for those to `corrections`.
REVISION = 2
_KEY = "the pipeline's revision"
STAMP = {_KEY: REVISION}
_CHANGED_DEFAULTS = {  # each as it was, and as it is
    "calibration.search_s": (600, None),
    "verify.repair_budget_s": (60, None),
    "model.postprocess.report_limits": (False, True),
}


def _is_before(revision: int, manifest: ExportManifest) -> bool:
    return (manifest.made_from or {}).get(_KEY, 0) < revision


def may_be_untuned(manifest: ExportManifest) -> bool:
    """Tells whether an earlier export, which does not say if it was tuned, was made where its engine could not run."""
    return _is_before(1, manifest) and (manifest.verified.status != "passed" or manifest.verified.later is not None)


def recorded_sources(settings: Settings, manifest: ExportManifest, requested: Values) -> Values:
    """Returns what the export was made from, with today's value wherever only the way to describe it has changed."""
    recorded = dict(manifest.made_from or {})
    if not _is_before(1, manifest):
        return recorded
    for key, defaults in _CHANGED_DEFAULTS.items():
        if (recorded.get(key), requested[key]) == defaults:
            recorded[key] = requested[key]
    for key in ("calibration.data", "verify.data", "verify.labels", "engine"):
        path = operator.attrgetter(key)(settings)
        if (
            path
            and recorded.get(key) != requested[key]
            and recorded.get(key) == {"content": _digest_of_every_file(path)}
        ):
            recorded[key] = requested[key]
    return recorded


def _digest_of_every_file(root: Path) -> str:
    """Returns the digest that earlier exports knew a folder by, which took in files that are no data."""
    checksums, seen = {}, set()
    for folder, folders, names in os.walk(root, followlinks=True):
        seen.add(os.path.realpath(folder))
        folders[:] = sorted(
            name for name in folders if name[0] != "." and os.path.realpath(Path(folder, name)) not in seen
        )
        for name in names:
            if name[0] != "." and name.lower() not in ("thumbs.db", "desktop.ini"):
                file = Path(folder, name)
                checksums[file.relative_to(root).as_posix()] = file.is_file() and files.sha256_of(file)
    return files.fingerprint(checksums)


def corrections(settings: Settings, manifest: ExportManifest, folder: Path) -> Iterator[str]:
    """Yields why an export of these very settings and this model has to be made again all the same."""
    reasons = list(_of_revision_1(settings, manifest, folder)) if _is_before(1, manifest) else []
    yield from reasons
    if _is_before(2, manifest) and not (reasons or settings.engine):
        yield from _of_revision_2(settings, manifest)


def _of_revision_2(settings: Settings, manifest: ExportManifest) -> Iterator[str]:
    filled = manifest.checkpoint.settings if manifest.checkpoint else {}
    if (
        any(key.startswith("model.preprocess.") for key in filled)
        and filled.get("model.preprocess.resize") != "letterbox"
    ):
        yield "it may resize images otherwise than its checkpoint's library does"
    if settings.model.generator or "early_residual" in settings.lowering.assume_fixed:  # no generator has that pattern
        return
    # Only the graph that was built shows which convolutions stayed in fp32. In the model's own file, any may have.
    engines = [part.settings for part in manifest.parts.values() if part.runtime] or [manifest.settings]
    store, digests = Store(settings.engines_dir), (engine["graph"] for engine in engines if engine.get("graph"))
    built = [entry.folder for digest in digests for entry in store.entries("graphs", digest)]
    if len(built) == len(engines):
        is_affected = any(_reads_early(graph / model_storage.MODEL_FILE, graph.name, any_type=False) for graph in built)
    elif not manifest.parts and (source := _local_model_file(settings, manifest)):
        is_affected = _reads_early(source, manifest.source_sha256, any_type=True)
    else:
        yield "it was made before early_residual was corrected, and its graph is not in the store to look for that"
        return
    if is_affected:
        yield "it was made before the pipeline corrected early_residual"


@functools.cache
def _reads_early(path: Path, digest: str, *, any_type: bool) -> bool:
    """Tells whether a graph has the pattern of `early_residual`. `digest` keeps the answer from outliving the file."""
    from pipeline.graph.edit import all_nodes
    from pipeline.graph.faults.early_reads import joins_convolution_and_recent_tensor
    from pipeline.graph.files.normalize import load_normalized

    nodes = all_nodes(load_normalized(path).graph)
    return any(joins_convolution_and_recent_tensor(node, any_type=any_type) for node in nodes)


def _of_revision_1(settings: Settings, manifest: ExportManifest, folder: Path) -> Iterator[str]:
    if settings.engine:
        if manifest.verified.status != "passed" and not settings.engine.is_dir():
            yield "its plan was never checked against the model"
        return
    precision, built = manifest.settings["precision"], manifest.runs_on
    if precision in CALIBRATED:  # the quantizer wrote that pattern itself, whatever the model
        yield "it was made before the pipeline corrected fp16_channel_scales"
        return
    if settings.model.postprocess.nms:
        yield "it was made before suppression in the engine was corrected"
    yield from _consumer_corrections(settings, manifest, folder)
    if path := _local_model_file(settings, manifest):
        if unlisted := set(model_storage.weights_files(path)) - manifest.weights_sha256.keys():
            yield f"it does not record which weights were in {min(unlisted)}"
        elif causes := _model_corrections(path, manifest.source_sha256, (built.backend, built.tensorrt), precision):
            yield f"it was made before the pipeline corrected {', '.join(causes)}"
    elif settings.model.onnx or precision == "fp32":  # no other fault applies to a generator's graph
        yield "it was made before known faults were corrected, and its model is not in the store to look for them"


def _consumer_corrections(settings: Settings, manifest: ExportManifest, folder: Path) -> Iterator[str]:
    if manifest.layout == "triton" and b"max_batch_size: 0" not in (folder / "config.pbtxt").read_bytes():
        yield "it lets Triton batch requests, though its outputs were not seen to follow the batch"
    if manifest.layout == "ultralytics" and (
        manifest.runtime.backend != CLASSIC
        or manifest.runtime.plugins
        or manifest.runs_on.later_tensorrt
        or settings.model.postprocess != PostprocessSettings()
        or len(manifest.profiles) > 1
        or any(name != "images" or span.min != span.max for name, span in manifest.profiles[0].items())
    ):
        yield "Ultralytics cannot load it, or would misread it"


@functools.cache
def _model_corrections(path: Path, sha256: str, library: tuple[str, str], precision: str) -> tuple[str, ...]:
    """Names the corrections that change this model's graph. `sha256` keeps the answer from outliving the file."""
    from pipeline.graph.edit import all_nodes, attribute
    from pipeline.graph.files.normalize import load_normalized
    from pipeline.sources import known_faults

    model = load_normalized(path)
    nodes = list(all_nodes(model.graph))
    operators = {node.op_type for node in nodes}
    lowered_otherwise = [
        node.op_type
        for node in nodes
        if node.op_type in ("GridSample", "RoiAlign", "EfficientNMS_TRT")
        or (node.op_type in ("ScatterElements", "ScatterND") and attribute(node, "reduction") == "add")
        or (node.op_type == "ScatterND" and "NonZero" in operators and operators & {"Div", "Mod"})
        or (node.op_type == "MultiHeadAttention" and attribute(node, "unidirectional"))
        or (node.op_type == "GroupQueryAttention" and attribute(node, "local_window_size", -1) > 0)
    ]
    faults = (name for name in known_faults.faults_in(model, *library, precision) if name != "early_residual")
    return tuple(dict.fromkeys([*faults, *lowered_otherwise]))


def _local_model_file(settings: Settings, manifest: ExportManifest) -> Path | None:
    """Returns the model's graph file if this host has it. Nothing is downloaded."""
    if settings.model.onnx and not model_file.scheme_of(settings.model):
        return model_file.local(settings.model.onnx)
    for entry in Store(settings.engines_dir).entries("sources"):
        for name, checksum in entry.manifest["files"].items():
            if checksum["sha256"] == manifest.graph_sha256:
                return entry.folder / name
    return None
