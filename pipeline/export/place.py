"""The folder that an export lives in: whose it is, and how it is replaced as a whole."""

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
from pipeline.export.manifest import MANIFEST, Manifest, read_manifest

# What running the engine leaves in its folder, or a kill while export.json is updated.
_LEFT_BY_USE = re.compile(
    r"cache/runtime/[0-9a-f]{20}/[0-9a-f]{20}\.(cache|json)(\.unreadable-[0-9a-f]{6})?"
    rf"|__pycache__/infer\.[\w.-]*pyc|(.*/)?{re.escape(files.TEMPORARY_PREFIX)}[0-9a-f]{{12}}"
)
_UNLISTED = ("engine.plan", "infer.py", "config.pbtxt", "1/model.plan")  # of exports from before they listed files


def folder_for(to: Path, layout: str, model: str) -> Path:
    """For Triton, `to` is the model repository."""
    return to / files.slug(model, 100) if layout == "triton" else to


def is_vacant(folder: Path) -> bool:
    return not folder.exists() or (
        folder.is_dir() and all(files.is_system_litter(path.name) for path in folder.iterdir())
    )


def read_ours(folder: Path) -> Manifest | None:
    """The export that is there, or None if the place is vacant. Anything else is refused."""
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
    if manifest := read_ours(folder):
        ours = {MANIFEST, *(manifest.files or (*_UNLISTED, *manifest.runtime.plugins))}
        names = (
            item.relative_to(folder).as_posix() for item in folder.rglob("*") if item.is_symlink() or not item.is_dir()
        )
        others = (name for name in names if name not in ours and not files.is_system_litter(name))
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
    """Undo what a kill left: put the earlier export back if its successor never arrived, and drop staged files."""
    if (folder := folder.resolve()).parent.is_dir():
        with _lock(folder):
            _recover(folder)


def _recover(folder: Path) -> None:
    leftover = re.compile(rf"\.{re.escape(folder.name)}\.(earlier|staged)-[0-9a-f]{{12}}")
    for path, match in [(item, found) for item in folder.parent.iterdir() if (found := leftover.fullmatch(item.name))]:
        if match[1] == "earlier" and not folder.exists():
            system.replace(path, folder)
        else:
            _discard(path, folder)


def _discard(path: Path, folder: Path) -> None:
    """Renamed first, so that a half-deleted folder is never taken for a whole one."""
    with contextlib.suppress(OSError):
        system.replace(path, doomed := _beside(folder, f"staged-{secrets.token_hex(6)}"))
        shutil.rmtree(doomed)


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield a folder to fill. It takes the place of an earlier export, or a vacant one, only if the block succeeds."""
    folder, token = folder.resolve(), secrets.token_hex(6)
    staged, earlier = _beside(folder, f"staged-{token}"), _beside(folder, f"earlier-{token}")
    with _lock(folder):
        staged.mkdir(parents=True)
        try:
            yield staged
            for path in (item for item in staged.rglob("*") if item.is_file()):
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
        for item in sorted(staged.iterdir(), key=lambda path: path.name == MANIFEST):
            system.replace(item, folder / item.name)
    elif not system.exchange(staged, folder):
        system.replace(folder, earlier)
        system.replace(staged, folder)
