"""Finds the folders that hold configs."""

from __future__ import annotations

from pathlib import Path

import pipeline
from pipeline.core import files
from pipeline.core.errors import InputError


def bundled_conf() -> Path:
    """Returns the folder of the built-in configs: inside the package in a wheel, and beside it in a checkout."""
    package = Path(pipeline.__file__).resolve().parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def user_confs(config_dir: str | None) -> list[Path]:
    """Returns the user's config folders, the one that takes precedence first."""
    explicit = [files.match_case(files.user_path(config_dir))] if config_dir else []
    if explicit and not explicit[0].is_dir():
        raise InputError(f"the config folder '{explicit[0]}' does not exist.", "check --config-dir.")
    folders = (folder.resolve() for folder in (*explicit, Path("conf")) if folder.is_dir())
    return [folder for folder in dict.fromkeys(folders) if folder != bundled_conf()]
