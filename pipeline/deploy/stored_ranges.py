"""Notices when an export whose calibration ranges came from the store would now be given other ranges.

Ranges from `calibration.data` or `calibration.ranges` need nothing of this: those files count by their content.
"""

from __future__ import annotations

from pathlib import Path

import msgspec

from pipeline.build import calibration
from pipeline.cache.entries import Store
from pipeline.config.precision import CALIBRATED
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.overrides import Values
from pipeline.core.record.export_manifest import ExportManifest
from pipeline.core.record.parts import PARTS
from pipeline.core.record.run import RunRecord

_KEY, _PARTS_KEY = "the stored ranges", "the stored ranges of each part"


class _RangesUsed(msgspec.Struct, frozen=True):
    digest: str
    precision: str
    skip_nodes: tuple[str, ...]
    families: tuple[str, ...]
    measured_under: Values | None


def describe(run_folder: Path, record: RunRecord) -> Values:
    """Returns what an export records of the stored ranges that its run took, if it took any."""
    if record.parts:
        by_part = {name: describe(run_folder / PARTS / name, part) for name, part in record.parts.items()}
        taken_by_part = {name: described[_KEY] for name, described in by_part.items() if described}
        return {_PARTS_KEY: taken_by_part} if taken_by_part else {}
    build, path = record.build.facts, run_folder / calibration.FILE
    if record.config.get("engine") or not (build and build.precision in CALIBRATED and path.is_file()):
        return {}
    taken = calibration.read(path)
    if not taken.families:
        return {}
    used = _RangesUsed(taken.digest, build.precision, taken.skip_nodes, taken.families, taken.measured_under)
    return {_KEY: files.plain(used)}


def changes(settings: Settings, manifest: ExportManifest) -> list[str]:
    """Returns why the export is stale. A store that has no ranges for it, as on a fresh CI runner, gives no reason."""
    sources = manifest.made_from or {}
    by_part = sources.get(_PARTS_KEY, {}).items()
    own = _changes(settings, sources[_KEY]) if _KEY in sources else []
    return own + [f"part '{name}': {reason}" for name, recorded in by_part for reason in _changes(settings, recorded)]


def _changes(settings: Settings, recorded: Values) -> list[str]:
    used = msgspec.convert(recorded, _RangesUsed)
    for stored in calibration.in_store(Store(settings.engines_dir), used.families, used.precision):
        if stored.ranges.digest == used.digest:
            if stored.failed:
                return ["its calibration ranges have since failed verification"]
            skipped = stored.ranges.skip_nodes if stored.ranges.precision == used.precision else ()
            return [] if set(skipped) <= set(used.skip_nodes) else ["more nodes have since had to stay in fp16"]
        if stored.ranges.measured_under == used.measured_under and not stored.failed:
            return ["the model was calibrated again"]
    return []
