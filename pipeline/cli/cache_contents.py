"""Implements the `cache` actions that list, show, check and prune what is stored."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Mapping

from pipeline.cache import maintenance, multiparts, plans, timing_caches, winners
from pipeline.cache.cache_folder import CacheOrigin
from pipeline.cache.cache_header import read_header
from pipeline.cache.entries import MANIFEST, PORTABLE_KINDS, Store, StoreEntry
from pipeline.cache.maintenance import StoreLocations
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.build import EngineCacheKey
from pipeline.core.units import format_size
from pipeline.report import terminal
from pipeline.report.terminal import say
from pipeline.trt.capabilities import RTX_DEFAULT_CAPABILITIES

_LISTED_ONE_BY_ONE = ("plans", "ranges")


def gpus_of(recipe: EngineCacheKey) -> str:
    """Names the GPU model or the compute capabilities that an engine was built for."""
    return recipe.gpu or ", ".join(recipe.compute_capabilities or RTX_DEFAULT_CAPABILITIES)


def _entry_row(entry: StoreEntry, part_of: Mapping[str, str]) -> list[object]:
    manifest, where = entry.manifest, ["any", "any"]
    if stored := plans.describe(entry):
        recipe, about = stored.recipe, stored.about
        name = f"{about.model} of {whole}" if (whole := part_of.get(plans.sha256_of(entry))) else about.model
        what = f"{name}, {about.precision}, {recipe.backend} {recipe.tensorrt}, {plans.verification_status(entry)}"
        where = [gpus_of(recipe), recipe.os or "any"]
    else:
        what = ", ".join(str(entry.data.get(name, "?")) for name in ("model", "method"))
    kind = entry.kind.replace("plans", "engine")
    return [
        kind,
        entry.key,
        format_size(entry.size_bytes),
        what,
        *where,
        f"{manifest['host']} ({manifest['os']})",
        manifest["created"][:10],
    ]


def _cache_row(
    name: object, kind: str, size_bytes: int, origin: CacheOrigin, *, entries: int | None = None, created: str = ""
) -> list[object]:
    what = f"TensorRT {origin.tensorrt or 'unknown'}" + ("" if entries is None else f", {entries} entries")
    gpu = f"{origin.gpu} ({origin.compute_capability})" if origin.compute_capability else origin.gpu
    return [
        kind,
        name,
        format_size(size_bytes),
        what,
        *(text or "unknown" for text in (gpu, origin.os, origin.host)),
        created[:10],
    ]


def _size_on_disk(entry: StoreEntry) -> int:
    return entry.size_bytes + (entry.folder / MANIFEST).stat().st_size


def _winner_rows(store: Store) -> list[list[object]]:
    """Returns one row for all the tuning results of each GPU and TensorRT."""
    by_host: dict[winners.TimedOn | None, list[StoreEntry]] = defaultdict(list)
    for entry in store.entries(winners.KIND):
        by_host[winners.timed_on(entry)].append(entry)
    return [
        [
            winners.KIND,
            "",
            format_size(sum(map(_size_on_disk, entries))),
            f"{len(entries)} tuning results, " + (f"{host.backend} {host.tensorrt}" if host else "in another format"),
            host.gpu_description if host else "unknown",
            "any",
            entries[0].manifest["host"],
            entries[0].manifest["created"][:10],
        ]
        for host, entries in by_host.items()
    ]


def list_items(places: StoreLocations, arguments: argparse.Namespace) -> None:
    """Prints a table of the stored engines, calibration ranges, tuning results and caches."""
    store = places.store
    part_of = {
        sha256: " and ".join(sorted({summary.model for _, summary in wholes}))
        for sha256, wholes in multiparts.by_plan(store).items()
    }
    rows = [_entry_row(entry, part_of) for kind in _LISTED_ONE_BY_ONE for entry in store.entries(kind)]
    rows += _winner_rows(store)
    for cache in places.caches.find() if places.caches else ():
        rows.append(
            _cache_row(
                cache.path.stem,
                cache.kind,
                cache.size_bytes,
                cache.origin,
                entries=cache.entries,
                created=cache.created,
            )
        )
    if places.single and (file := timing_caches.read_file(places.single)):
        rows.append(_cache_row(terminal.short(file.path), "timing", len(file.data), file.origin))
    sizes = {
        kind: sum(_size_on_disk(entry) for entry in entries)
        for kind in store.kinds()
        if kind not in (*_LISTED_ONE_BY_ONE, winners.KIND) and (entries := store.entries(kind))
    }
    if rows:
        terminal.show_table(rows, ["kind", "id", "size", "what", "GPU", "OS", "from", "date"])
    if sizes:
        say(f"Working files: {', '.join(f'{kind} {format_size(size)}' for kind, size in sizes.items())}.")
    if not (rows or sizes):
        say(f"Nothing is stored in {store.root}.")


def show(places: StoreLocations, arguments: argparse.Namespace) -> None:
    """Prints as JSON all that is known about a stored entry or a timing-cache file."""
    name = arguments.item or str(places.settings.timing_cache)
    matches: list[object] = [
        {"folder": entry.folder, **entry.manifest, "verdicts": plans.verdicts(entry)}
        for kind in PORTABLE_KINDS
        for entry in places.store.entries(kind)
        if entry.key.startswith(name)
    ]
    matches += [cache for cache in (places.caches.find() if places.caches else ()) if cache.path.stem.startswith(name)]
    if not matches and (path := files.match_case(files.user_path(name))).is_file():
        matches = [
            {"path": path, "size_bytes": path.stat().st_size, "header": read_header(timing_caches.read_raw_cache(path))}
        ]
    if not matches:
        raise InputError(
            f"'{name}' is neither a stored item nor a file.", "give an id from `cache list`, or a timing-cache file."
        )
    print(json.dumps(files.plain(matches[0] if len(matches) == 1 else matches), indent=1))


def check(places: StoreLocations, arguments: argparse.Namespace) -> None:
    """Checks every checksum in the store and the caches, and raises an error that lists any damage."""
    total, problems = maintenance.check(places.store, places.caches)
    if single := places.single:
        total += 1
        problems += (
            [] if read_header(single.read_bytes()) else [f"{single}: it does not look like a whole timing cache"]
        )
    if problems:
        listed = "".join(f"\n    {problem}" for problem in problems)
        raise InputError(
            f"{len(problems)} of {total} are damaged:{listed}", "a run that needs one sets it aside and makes it again."
        )
    say(f"All {total} are whole.")


def prune(places: StoreLocations, arguments: argparse.Namespace) -> None:
    """Removes what is over the limits of age and size, or only lists it with --dry-run."""
    if arguments.older_than is None and arguments.max_size is None:
        raise InputError(
            "prune needs a limit.", "add --older-than 30d or --max-size 10GiB; --dry-run shows what would go."
        )
    pruning = maintenance.to_prune(places.store, places.caches, arguments.older_than, arguments.max_size)
    sizes = []
    for stored in (stored for stored in pruning.to_remove if not stored.was_used_since()):
        say(f"{format_size(stored.size_bytes):>10}  {terminal.short(stored.path)}")
        sizes.append(stored.size_bytes)
        if not arguments.dry_run:
            stored.remove()
    for reason in pruning.kept:
        say(f"note: kept {reason}.")
    action = "Would remove" if arguments.dry_run else "Removed"
    say(f"{action} {len(sizes)} of the stored entries ({format_size(sum(sizes))}).")
