"""Describes stored engines, explains why one was not found, and keeps the verdicts beside each."""

from __future__ import annotations

import itertools
import platform
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from pipeline.cache.entries import Store, StoreEntry, read_entry
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.build import EngineCacheKey
from pipeline.core.units import format_size

PLAN = "engine.plan"
UNCROWDED_PLAN = "uncrowded.plan"  # in an export
VERDICT_FORMAT = 1
FIRST_BUILD = "no engine of this model is stored"
_MOST_COMPARED = 30
_LONGEST_CHANGE, _LONGEST_REASON = 200, 400  # characters
_FLOORS = ("box_iou", "score_kept")  # limits that are stricter when higher, as are those called min_*
_UNSHOWN = {"source": "weights changed", "structure": "graph changed", "graph": "converted graph changed"}
_LABELS = {"tensorrt": "TensorRT", "gpu": "GPU", "os": "OS", "cuda": "CUDA", "tf32": "TF32"}


class ModelSummary(Struct, frozen=True):
    """Describes the model that a stored engine was built from."""

    model: str
    source: str
    structure: tuple[int, int]  # nodes and parameters
    precision: str
    rewrites: tuple[str, ...] = ()


class EngineMetadata(Struct, frozen=True):
    """Holds what a plan's manifest must say for the plan to be used."""

    recipe: EngineCacheKey
    about: ModelSummary
    graph_key: str
    build_s: float
    warnings: tuple[str, ...]


class _Verdict(Struct):
    """Holds the fields that every verdict has."""

    created: str
    graph: str
    engine: str


def describe(entry: StoreEntry) -> EngineMetadata | None:
    """Returns what a manifest says of its plan, or None for another kind of entry or an altered manifest."""
    try:
        return msgspec.convert(entry.data, EngineMetadata)
    except msgspec.ValidationError:
        return None


def sha256_of(entry: StoreEntry) -> str:
    """Returns the checksum of a stored engine's plan."""
    return str(entry.manifest["files"][PLAN]["sha256"])


def explain_miss(store: Store, family: str, facts: dict[str, Any]) -> str:
    """Says how this build differs from the most similar stored one."""
    folders = sorted(store.folders("plans", family), key=lambda folder: folder.stat().st_mtime, reverse=True)
    new, about = files.plain(facts), msgspec.convert(files.plain(facts), ModelSummary)
    described = ((entry, plan) for folder in folders if (entry := read_entry(folder)) and (plan := describe(entry)))
    related = ((entry.data, rank) for entry, plan in described if (rank := _similarity(plan.about, about)))
    comparisons = [
        (-rank, _changes(old["about"] | old["recipe"], new)) for old, rank in itertools.islice(related, _MOST_COMPARED)
    ]
    if not comparisons:
        return FIRST_BUILD
    return textwrap.shorten(", ".join(min(comparisons, key=lambda pair: (pair[0], len(pair[1])))[1]), _LONGEST_REASON)


def _similarity(old: ModelSummary, new: ModelSummary) -> int:
    """Scores how likely two models are to be versions of one another.

    Unrelated models score 0, though they often share their inputs' names, a count of nodes, or the name model.onnx.
    """
    same_name = old.model == new.model and new.model.lower() != "model"
    same_structure = old.structure == new.structure and new.structure[1] > 0
    return 4 * (old.source == new.source) + 2 * same_name + same_structure


def _changes(old: Values, new: Values) -> list[str]:
    names = [name for name in {**new, **old} if old.get(name) != new.get(name) and name != "model"]
    consequences = {
        "structure": ["source"],
        "precision": ["tf32"],
        "backend": ["tensorrt", "gpu", "os", "cuda", "machine"],
    }
    hidden = {name for cause in names for name in consequences.get(cause, ())}
    if {"source", "precision", "rewrites", "profiles"} & set(names):
        hidden.add("graph")

    def worded(name: str) -> str:
        label = _LABELS.get(name, name)
        was, now = (
            "default" if value is None else format_size(value) if name == "workspace" else str(value)
            for value in (old.get(name), new.get(name))
        )
        return f"{label} {was} -> {now}" if len(was + now) <= _LONGEST_CHANGE else f"{label} changed"

    return [_UNSHOWN.get(name) or worded(name) for name in names if name not in hidden]


def add_verdict(plan: StoreEntry, verdict: dict[str, Any]) -> None:
    """Stores a verdict beside an entry.

    There is one file for each distinct verdict and host, so that hosts never write to the same one.
    """
    record = {"format": VERDICT_FORMAT, "host": platform.node(), **verdict}
    files.write_json(plan.folder / f"verdict-{files.fingerprint(record)}.json", record | {"created": files.now()})


def verdicts(plan: StoreEntry) -> list[dict[str, Any]]:
    """Returns the readable verdicts beside an entry, oldest first."""
    records = []
    for path in plan.folder.glob("verdict-*.json"):
        try:
            record = files.read_json(path)
            files.check_format(record, VERDICT_FORMAT, path)
            msgspec.convert(record, _Verdict)
        except (InputError, msgspec.ValidationError):
            continue
        records.append(record)
    return sorted(records, key=lambda record: record["created"])


def verification_status(plan: StoreEntry, limits: Values | None = None) -> str:
    """Returns the latest verdict on the engine itself that bears on these limits: passed, failed or unverified.

    A failure under stricter limits says nothing about them, nor does a pass under looser ones. With none given, they
    are those of the latest pass.
    """
    records = [(verdict, "failed" in (verdict["graph"], verdict["engine"])) for verdict in verdicts(plan)]
    limits = limits or next((verdict.get("tolerance") for verdict, failed in reversed(records) if not failed), None)
    relevant = [
        (verdict["engine"], failed)
        for verdict, failed in records
        if not (limits and (verdict_limits := verdict.get("tolerance")))
        or (implies(limits, verdict_limits) if failed else implies(verdict_limits, limits))
    ]
    decided = [engine for engine, _ in relevant if engine != "skipped"]
    return decided[-1] if decided else "failed" if relevant and relevant[-1][1] else "unverified"


def implies(strict: Values, loose: Values) -> bool:
    """Tells whether all that meets the first limits meets the second."""

    def holds(name: str, first: Any, second: Any) -> bool:
        if first == second or second is None:  # None is no limit
            return True
        numbers = {type(first), type(second)} <= {int, float}
        return numbers and (first > second) == (name.startswith("min_") or name in _FLOORS)

    return all(holds(name, strict[name], loose[name]) for name in strict.keys() & loose.keys() - {"asked"})


@dataclass(frozen=True)
class PlanFile:
    """Refers to a serialized engine on disk."""

    path: Path
    sha256: str
    entry: StoreEntry | None = None  # None for a plan from another tool
    uncrowded: PlanFile | None = None  # a detector's second engine
