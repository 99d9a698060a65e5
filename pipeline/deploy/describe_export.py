"""Turns a run's record into what export.json says."""

from __future__ import annotations

from pathlib import Path

import msgspec
from msgspec.structs import asdict

import pipeline
from pipeline.cache import entries, plans
from pipeline.config import options
from pipeline.config.preprocess import PreprocessSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import VerificationError
from pipeline.core.overrides import Values
from pipeline.core.record.build import BuildFacts
from pipeline.core.record.export_manifest import (
    CACHE,
    FORMAT,
    PROCESSOR,
    ExportManifest,
    ExportRuntime,
    ExportVerification,
    HostRequirements,
    Preprocessing,
    is_carried,
)
from pipeline.core.record.figures import figures_of
from pipeline.core.record.generation import LOGITS
from pipeline.core.record.run import RunRecord
from pipeline.core.record.verify import MORE_EVIDENCE, Check, VerifyFacts
from pipeline.core.signature.token_choice import NEXT_TOKEN
from pipeline.deploy.task_facts import TaskFacts, output_tasks
from pipeline.graph.execution.synthetic import channel_axis
from pipeline.sources.model_storage import combined_sha256
from pipeline.trt.capabilities import RTX_DEFAULT_CAPABILITIES


def noun(record: RunRecord) -> str:
    """Returns what messages call the result of a run."""
    return "model" if record.layout else "engine"


def failed_verification(record: RunRecord) -> VerificationError:
    """Returns the refusal to export what failed verification, in this run or else in an earlier one."""
    reason = record.verify.reason if record.verify.status == "failed" else "so says its latest verdict in the store."
    return VerificationError(f"this {noun(record)} failed verification: {reason}", "export a run that passes.")


def verification(record: RunRecord, entry: entries.StoreEntry | None) -> ExportVerification:
    """Returns this run's verdict, or else the store's, since another run may have checked the same engine."""
    stage = record.verify
    facts = stage.facts or VerifyFacts(Check("skipped", stage.reason), Check("skipped", stage.reason))
    stored = plans.verification_status(entry, files.plain(facts.tolerance)) if entry else "unverified"
    if "failed" in (stage.status, stored):
        raise failed_verification(record)
    if facts.lacks_evidence:
        raise VerificationError(
            f"this quantized {noun(record)} is not exported, because {facts.lacks_evidence}.", MORE_EVIDENCE
        )
    if "passed" in (stage.status, stored):
        return ExportVerification(
            **asdict(facts), status="passed", verdicts=tuple(plans.verdicts(entry) if entry else ())
        )
    return ExportVerification(**asdict(facts), status="unverified")


def runs_on(record: RunRecord) -> HostRequirements:
    """Returns what a host needs in order to run a run's engine."""
    return msgspec.structs.replace(_hardware(record), packages=_packages(record))


def _hardware(record: RunRecord) -> HostRequirements:
    host, recipe = record.environment, record.build.facts and record.build.facts.recipe
    assert host.backend and host.tensorrt
    if not recipe:  # a plan from another tool: this host is all we know
        return HostRequirements(
            host.backend, host.tensorrt, False, (host.os,), gpu=host.gpu.model if host.gpu else None
        )
    needs = HostRequirements(
        host.backend, host.tensorrt, later_tensorrt=recipe.version_compatible, os=("linux", "windows")
    )
    if recipe.os:
        return msgspec.structs.replace(needs, os=(recipe.os,), machine=recipe.machine, gpu=recipe.gpu)
    targets = (recipe.gpu,) if recipe.gpu else recipe.compute_capabilities or RTX_DEFAULT_CAPABILITIES
    return msgspec.structs.replace(needs, compute_capabilities=targets)


def _packages(record: RunRecord) -> tuple[str, ...]:
    """Lists what infer.py imports. TensorRT's packages for one version may have a .post suffix."""
    host, recipe = record.environment, record.build.facts and record.build.facts.recipe
    version = f">={host.tensorrt}" if recipe and recipe.version_compatible else f"=={host.tensorrt}.*"
    cuda = recipe.cuda if recipe else None
    library = str(host.backend).replace("_", "-") + (f"-cu{cuda}" if cuda else "")
    return library + version, f"cuda-bindings=={cuda}.*" if cuda else "cuda-bindings", "numpy"


def _preprocessing(record: RunRecord) -> dict[str, Preprocessing]:
    parsed, by_input = record.parse.facts, {}
    assert parsed
    if record.layout and record.layout.generation:  # its processor says how
        return {}
    steps = options.read(PreprocessSettings, record.config["model"]["preprocess"])
    for tensor in (tensor for tensor in parsed.inputs if len(tensor.shape) == 4):
        if axis := {"nchw": 1, "nhwc": 3}.get(steps.layout) or channel_axis(parsed.profiles[0][tensor.name].opt):
            as_pixels = tensor.name in options.many(options.text)(record.config["casting"]["uint8_inputs"])
            by_input[tensor.name] = Preprocessing(
                declared=steps != PreprocessSettings(),
                resize=steps.resize,
                crop_fraction=steps.crop_fraction,
                channels=steps.channels,
                scale=steps.scale or (1.0 if "int" in tensor.dtype else 1 / 255),
                mean=steps.mean,
                std=steps.std,
                layout="nchw" if axis == 1 and not as_pixels else "nhwc",
                in_engine=("scale", "mean", "std") if as_pixels else (),
                interpolation=steps.interpolation,
                side_multiple=steps.side_multiple,
                rounding=steps.rounding,
            )
    return by_input


def carried_settings(config: Values) -> Values:
    """Returns the settings that describe the model and differ from their defaults, by dotted key."""
    values = dict(options.flatten(Settings, config))
    carried = ((key, field) for key, field in options.walk(Settings) if key in values and is_carried(key, field))
    return {key: values[key] for key, field in carried if values[key] != files.plain(field.default)}


def manifest_of(record: RunRecord, plan: Path, task_facts: TaskFacts) -> ExportManifest:
    """Returns the manifest for a run's engine, and refuses one that failed verification."""
    build = record.build.facts
    assert build and build.engine_sha256
    verified = verification(record, entries.read_entry(plan.parent) if build.onnx else None)
    return whole_model(record, task_facts, verified=verified, runs_on=runs_on(record), sha256=build.engine_sha256)


def build_settings(build: BuildFacts) -> Values:
    """Returns what an engine was built with."""
    forms = {"forms": build.forms} if build.forms else {}
    return {"precision": build.precision, "rewrites": build.rewrites or (), **files.plain(build.recipe or {}), **forms}


def runtime_of(record: RunRecord, sha256: str) -> ExportRuntime:
    """Returns how to load a run's engine from an export."""
    assert record.runtime and record.environment.backend
    return ExportRuntime(
        cache=CACHE,
        plugins=tuple(Path(plugin).name for plugin in record.runtime.plugins),
        cuda_graphs=record.runtime.cuda_graphs,
        streams=record.runtime.streams,
        sha256=sha256,
        backend=record.environment.backend,
    )


def whole_model(
    record: RunRecord, task_facts: TaskFacts, *, verified: ExportVerification, runs_on: HostRequirements, sha256: str
) -> ExportManifest:
    """Returns a manifest with all that is said alike of one engine and of a model in several parts."""
    parsed, build = record.parse.facts, record.build.facts
    assert parsed and build
    return ExportManifest(
        format=FORMAT,
        pipeline=pipeline.__version__,
        created=files.now(),
        model=parsed.model,
        untrained=parsed.untrained,
        source_sha256=combined_sha256(parsed.sha256, parsed.weights_sha256),
        graph_sha256=parsed.sha256,
        weights_sha256=parsed.weights_sha256 or {},
        settings=build_settings(build),
        inputs=build.inputs or parsed.inputs,
        outputs=build.outputs or parsed.outputs,
        profiles=build.profiles or parsed.profiles,
        verified=verified,
        preprocessing=_preprocessing(record),
        meaning=describe_outputs(record),
        tasks=task_facts.tasks,
        class_names=task_facts.class_names,
        processor=PROCESSOR if task_facts.processor else None,
        processing=parsed.framing,
        output_origins=task_facts.output_origins,
        checkpoint=parsed.checkpoint,
        padding=parsed.padding,
        figures=figures_of(record),
        config=carried_settings(record.config),
        untuned=record.tuning.reason if record.tuning and record.tuning.status == "skipped" else None,
        runs_on=runs_on,
        runtime=runtime_of(record, sha256),
    )


_BY_TASK = {
    "classes": "a score for each class; the largest names the answer",
    "tokens": "a score for each token of the vocabulary, at each position; the largest names the answer",
    "detections": "a detector's boxes and scores, as the source model gives them",
    "masks": "a segmentation, with values for each pixel",
    "images": "images",
    "embeddings": "vectors, to be compared by cosine similarity",
    "spans": "for each token, a score that the answer starts there, or that it ends there",
    "entities": "a score for each tag, at each token; the largest names the token's tag",
    "transcripts": "a score for each token, at each frame; take the largest, merge repeats and drop CTC's blank",
    "rankings": "a score for each pair of query and passage; the higher, the more relevant",
    "depth": "a depth, or its inverse, for each pixel",
    "waveforms": "audio samples",
}


def describe_outputs(record: RunRecord) -> dict[str, str]:
    """Describes each of the engine's outputs, by its name."""
    parsed, built = record.parse.facts, record.build.facts
    assert parsed and built
    if record.layout and record.layout.generation:
        return {LOGITS: "a score for each token of the vocabulary to come next", NEXT_TOKEN: "the best allowed token"}
    tasks = output_tasks(record)
    declared = (record.config.get("verify") or {}).get("task") not in (None, "auto")

    def words(name: str) -> str:
        if (task := tasks.get(name)) not in _BY_TASK:
            return (
                f"an input of {parsed.remainder}, the rest of the model"
                if parsed.remainder
                else "as in the source model"
            )
        return f"{task}: {_BY_TASK[str(task)]}" + ("" if declared else " (inferred from its shape and values)")

    postprocessed = parsed.framing.meaning() if parsed.framing else {}
    return {
        tensor.name: postprocessed.get(tensor.name) or words(tensor.name) for tensor in built.outputs or parsed.outputs
    }
