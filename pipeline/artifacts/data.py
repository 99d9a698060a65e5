"""Identifies a user's data by its content, so that it can be part of a store key."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.artifacts.witness import Witness

if TYPE_CHECKING:
    from pipeline.checks.data_files import Listing


@dataclass(frozen=True)
class Data:
    """Identifies a user's file or folder of inputs by a digest of its content."""

    digest: str
    listing: Listing = field(compare=False)
    witness: Witness = field(compare=False)

    @staticmethod
    def at(path: Path, without: Path | None = None) -> Data:
        """Lists and fingerprints the data. `without` is a file of labels, which may be kept among the inputs."""
        from pipeline.checks import data_files

        return Data._of(data_files.find(path, without))

    @staticmethod
    def of_file(path: Path) -> Data:
        """Fingerprints one file of any format."""
        from pipeline.checks.data_files import Listing

        return Data._of(Listing(path, ["."]))

    @staticmethod
    def _of(listing: Listing) -> Data:
        change_guard = Witness(listing.path, listing.files, listing.digest)
        return Data(change_guard.digest, listing, change_guard)
