"""Identifies a user's data by its content, so that it can be part of a store key."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.core.file_changes import FileChangeGuard

if TYPE_CHECKING:
    from pipeline.data.data_files import DataListing


@dataclass(frozen=True)
class UserData:
    """Identifies a user's file or folder of inputs by a digest of its content."""

    digest: str
    listing: DataListing = field(compare=False)
    change_guard: FileChangeGuard = field(compare=False)

    @staticmethod
    def at(path: Path, without: Path | None = None) -> UserData:
        """Lists and fingerprints the data. `without` is a file of labels, which may be kept among the inputs."""
        from pipeline.data import data_files

        return UserData._of(data_files.find(path, without))

    @staticmethod
    def of_file(path: Path) -> UserData:
        """Fingerprints one file of any format."""
        from pipeline.data.data_files import DataListing

        return UserData._of(DataListing(path, ["."]))

    @staticmethod
    def _of(listing: DataListing) -> UserData:
        change_guard = FileChangeGuard(listing.path, listing.files, listing.digest)
        return UserData(change_guard.digest, listing, change_guard)
