"""Turns the record of a model in several parts into its export.json, and lists the files that go beside that."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from pipeline.build.graph_spec import lossiest_arithmetic
from pipeline.cache import entries, multiparts, plans
from pipeline.core import files
from pipeline.core.errors import InputError, VerificationError
from pipeline.core.record.export_manifest import (
    PARTS_FORMAT,
    ExportManifest,
    ExportPart,
    GreedyRules,
    HostRequirements,
)
from pipeline.core.record.parts import ON_CPU, PARTS
from pipeline.core.record.run import RunRecord
from pipeline.deploy import describe_export, run_files
from pipeline.deploy.moved_files import find_moved_file
from pipeline.deploy.task_facts import TaskFacts
from pipeline.sources.model_storage import MODEL_FILE, combined_sha256


def describe(run_folder: Path, record: RunRecord, task_facts: TaskFacts) -> tuple[ExportManifest, dict[str, Path]]:
    """Returns the manifest, and where each of the parts' files comes from, by its name in the export."""
    assert record.layout
    steps = record.layout.chain.steps if record.layout.chain else ()
    with_graph = {step.part for step in steps if step.runtime == "onnxruntime" or step.cpu_graph}
    parts, sources, store = {}, dict[str, Path](), None
    for name, part in record.parts.items():
        parts[name] = _described(part)
        if part.build.reason != ON_CPU:
            plan, place = run_files.find_plan(run_folder, part), f"{PARTS}/{name}/{plans.PLAN}"
            parts[name] = _with_engine(name, parts[name], part, plan, place)
            sources |= {place: plan} | {plugin.name: plugin for plugin in run_files.find_plugins(run_folder, part)}
            store = plan.parents[2]
        if name in with_graph:
            parts[name] = replace(parts[name], graph=f"{PARTS}/{name}/{MODEL_FILE}")
            sources |= {f"{PARTS}/{name}/{file}": path for file, path in _graph_files(run_folder, name, part).items()}
    entry = entries.read_entry(store / multiparts.KIND / multiparts.key_of(record)) if store else None
    whole = describe_export.whole_model(
        record,
        task_facts,
        verified=describe_export.verification(record, entry),
        runs_on=_runs_on(record, list(parts.values())),
        sha256=files.fingerprint(files.plain([record.layout, [_identity(part) for part in parts.values()]])),
    )
    manifest = replace(
        whole,
        format=PARTS_FORMAT,
        runtime=replace(whole.runtime, plan=""),
        parts=parts,
        parts_layout=record.layout,
        greedy=_greedy_rules(task_facts) if record.layout.generation else None,
    )
    return manifest, sources


def _identity(part: ExportPart) -> str:
    return part.runtime.sha256 if part.runtime else part.source_sha256


def _described(record: RunRecord) -> ExportPart:
    parsed, built = record.parse.facts, record.build.facts
    assert parsed and built
    return ExportPart(
        source_sha256=combined_sha256(parsed.sha256, parsed.weights_sha256),
        inputs=built.inputs or parsed.inputs,
        outputs=built.outputs or parsed.outputs,
    )


def _with_engine(name: str, part: ExportPart, record: RunRecord, plan: Path, place: str) -> ExportPart:
    """Adds a part's engine, and refuses one that failed its own verification."""
    parsed, built = record.parse.facts, record.build.facts
    assert parsed and built and built.engine_sha256
    # The answers are the whole model's, so only its check can say whether there were enough of them.
    check = replace(record.verify, facts=record.verify.facts and replace(record.verify.facts, lacks_evidence=None))
    try:
        verified = describe_export.verification(replace(record, verify=check), entries.read_entry(plan.parent))
    except VerificationError as error:
        raise VerificationError(f"part '{name}': {error.message}", error.fix) from None
    return replace(
        part,
        runtime=replace(describe_export.runtime_of(record, built.engine_sha256), plan=place),
        runs_on=describe_export.runs_on(record),
        profiles=built.profiles or parsed.profiles,
        settings=describe_export.build_settings(built),
        effective_precision=lossiest_arithmetic(
            parsed.precision, parsed.outputs, built.precision, record.config["casting"]["io"]
        ),
        verified=verified,
        padding=parsed.padding,
    )


def _graph_files(run_folder: Path, name: str, record: RunRecord) -> dict[str, Path]:
    """Returns a part's ONNX file and its external weights, once they are seen to be those that were verified."""
    parsed = record.parse.facts
    assert parsed
    graph, weights = find_moved_file(parsed.source, run_folder, parsed.sha256), parsed.weights_sha256 or {}
    if graph is None or any(files.sha256_of(files.beside(graph, file)) != weights[file] for file in weights):
        raise InputError(
            f"'{parsed.source}' or its weights were changed or removed since they were verified as part '{name}'.",
            "run the pipeline again.",
        )
    if MODEL_FILE in weights:
        raise InputError(f"part '{name}' keeps its weights in a file called {MODEL_FILE}.", "save it with another.")
    return {MODEL_FILE: graph} | {Path(file).as_posix(): graph.parent / file for file in weights}


def _runs_on(record: RunRecord, parts: Sequence[ExportPart]) -> HostRequirements:
    """Returns what a host needs in order to run every part."""
    needs = [part.runs_on for part in parts if part.runs_on]
    on_cpu = ("onnxruntime",) if any(part.graph for part in parts) else ()
    if not needs:
        anywhere = replace(describe_export.runs_on(record), os=("linux", "windows"), gpu=None)
        return replace(anywhere, packages=("cuda-bindings", "numpy", *on_cpu))
    strictest = min(needs, key=lambda need: (need.later_tensorrt, need.gpu in (None, "Ampere or later")))
    capabilities = strictest.compute_capabilities and tuple(
        capability
        for capability in strictest.compute_capabilities
        if all(capability in (need.compute_capabilities or ()) for need in needs)
    )
    systems = tuple(system for system in strictest.os if all(system in need.os for need in needs))
    if capabilities == () or not systems:
        raise InputError(
            "the engines of this model were built for different hosts, so no host could run them all.",
            "set builder.compute_capabilities and builder.platform for the whole model, and not for a part.",
        )
    return replace(strictest, os=systems, compute_capabilities=capabilities, packages=(*strictest.packages, *on_cpu))


def _greedy_rules(task_facts: TaskFacts) -> GreedyRules:
    """Works out the checkpoint's rules ahead of time, so that infer.py needs no knowledge of any model."""
    from pipeline.runtime.generation.options import checkpoint_options
    from pipeline.runtime.generation.start_tokens import DETECT_LANGUAGE, start_tokens

    options, _ = checkpoint_options(task_facts.processor)
    knows_start = options.decoder_start_token_id is not None or options.bos_token_id is not None
    languages = tuple((options.lang_to_id or {}).values())
    pairs = options.forced_decoder_ids if options.no_timestamps_token_id is None else ()
    words = [word for word in options.bad_words_ids if word and set(word) - set(options.eos_token_id)]
    further = {
        "repetition_penalty": options.repetition_penalty != 1,
        "no_repeat_ngram_size": options.no_repeat_ngram_size,
        "min_length": options.min_length or options.min_new_tokens,
        "bad_words_ids": any(len(word) > 1 for word in words),
    }
    return GreedyRules(
        start=tuple(languages if token == DETECT_LANGUAGE else (token,) for token in start_tokens(options))
        if knows_start
        else (),
        end=options.eos_token_id,
        forced=tuple(
            (place, token) for place, token in ((1, options.forced_bos_token_id), *pairs) if token is not None
        ),
        suppressed=(*options.suppress_tokens, *(word[0] for word in words if len(word) == 1)),
        suppressed_first=options.begin_suppress_tokens,
        not_applied=tuple(name for name, is_set in further.items() if is_set),
    )
