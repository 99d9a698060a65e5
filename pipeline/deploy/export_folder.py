"""Checks that an export's folder belongs to the pipeline, and replaces it as a whole."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from pipeline.core import files, system
from pipeline.core.errors import InputError
from pipeline.core.record.export_manifest import MANIFEST, ExportManifest, read_manifest

# What running the engine leaves in its folder, or a kill while export.json is updated.
_LEFT_BY_USE = re.compile(
    r"cache/runtime/[0-9a-f]{20}/[0-9a-f]{20}\.(cache|json)(\.unreadable-[0-9a-f]{6})?"
    rf"|__pycache__/infer\.[\w.-]*pyc|(.*/)?{re.escape(files.TEMPORARY_PREFIX)}[0-9a-f]{{12}}"
)
_UNLISTED = ("engine.plan", "infer.py", "config.pbtxt", "1/model.plan")  # of exports from before they listed files


def folder_for(to: Path, layout: str, model: str) -> Path:
    """Returns the folder that a model is exported to.

    For Triton, `to` is the model repository.
    """
    return to / files.slug(model, 100) if layout == "triton" else to


def is_vacant(folder: Path) -> bool:
    """Tells whether a folder is missing, or holds nothing but what a file manager left."""
    return not folder.exists() or (
        folder.is_dir() and all(files.is_system_metadata(path.name) for path in folder.iterdir())
    )


def read_if_export(folder: Path) -> ExportManifest | None:
    """Returns the manifest of the export in a folder, or None if the folder is vacant.

    Anything else is refused.
    """
    if is_vacant(folder):
        return None
    if not (folder / MANIFEST).is_file():
        raise InputError(
            f"'{folder}' exists and is not an export of this pipeline.", "choose another export.to, or remove it."
        )
    try:
        return read_manifest(folder)
    except InputError as error:
        raise InputError(error.message, f"choose another export.to, or remove '{folder}'.") from error


def check_replaceable(folder: Path) -> None:
    """Refuses a folder that holds anything that the pipeline did not write."""
    if manifest := read_if_export(folder):
        exported = {MANIFEST, *(manifest.files or (*_UNLISTED, *manifest.runtime.plugins))}
        names = (
            path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()
        )
        others = (name for name in names if name not in exported and not files.is_system_metadata(name))
        if stray := next((name for name in others if not _LEFT_BY_USE.fullmatch(name)), None):
            raise InputError(
                f"'{folder}' has to be replaced, but it holds '{stray}', which the pipeline did not write.",
                "move that file out, or choose another export.to.",
            )


def _beside(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")


def _lock(folder: Path) -> contextlib.AbstractContextManager[None]:
    return system.host_lock(f"export {os.path.normcase(folder)}")


def recover(folder: Path) -> None:
    """Cleans up after a killed export: restores the earlier one if it was not replaced, and drops staged files."""
    if (folder := folder.resolve()).parent.is_dir():
        with _lock(folder):
            _recover(folder)


def _recover(folder: Path) -> None:
    leftover = re.compile(rf"\.{re.escape(folder.name)}\.(earlier|staged)-[0-9a-f]{{12}}")
    for path, match in [
        (sibling, matched) for sibling in folder.parent.iterdir() if (matched := leftover.fullmatch(sibling.name))
    ]:
        if match[1] == "earlier" and not folder.exists():
            system.replace(path, folder)
        else:
            _discard(path, folder)


def _discard(path: Path, folder: Path) -> None:
    """Deletes a folder after renaming it, so that a half-deleted folder is never taken for a whole one."""
    with contextlib.suppress(OSError):
        system.replace(path, renamed := _beside(folder, f"staged-{secrets.token_hex(6)}"))
        shutil.rmtree(renamed)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the place of the export's folder only if the block succeeds."""
    folder, token = folder.resolve(), secrets.token_hex(6)
    staged, earlier = _beside(folder, f"staged-{token}"), _beside(folder, f"earlier-{token}")
    with _lock(folder):
        staged.mkdir(parents=True)
        try:
            yield staged
            for path in (entry for entry in staged.rglob("*") if entry.is_file()):
                files.flush_to_disk(path)
            check_replaceable(folder)
            _put_in_place(staged, folder, earlier)
        except OSError as error:
            error.filename = str(folder)
            raise
        finally:
            _recover(folder)


def _put_in_place(staged: Path, folder: Path, earlier: Path) -> None:
    if not folder.exists():
        system.replace(staged, folder)
    elif is_vacant(folder) and folder == Path.cwd().resolve():  # replacing it would strand the user's shell
        for entry in sorted(staged.iterdir(), key=lambda path: path.name == MANIFEST):
            system.replace(entry, folder / entry.name)
    elif not system.exchange(staged, folder):
        system.replace(folder, earlier)
        system.replace(staged, folder)
