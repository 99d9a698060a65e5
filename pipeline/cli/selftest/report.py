"""Defines the file that the self-test writes.

It is made to be attached to a public report.
"""

from __future__ import annotations

import contextlib
import getpass
import platform
import re
import sys
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from pipeline.core.record.run import Environment

FORMAT = 1
_PATH = re.compile(r"""(?<=['"])(?:[A-Za-z]:|~|\\)?[\\/][^'"\n]+|(?<![\w>])(?:[A-Za-z]:|~|\\)?[\\/][^\s'"]{2,}""")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)


class SelfTestOutcome(Struct, frozen=True):
    """Holds how a check ended, and the details to show."""

    status: Literal["passed", "incomplete", "skipped", "failed"]
    detail: str


class SelfTestCheck(SelfTestOutcome, frozen=True):
    """Holds the outcome of a check with its name and duration."""

    name: str
    seconds: float


class MachineSummary(Struct, frozen=True):
    """Describes the host without anything private.

    It is listed field by field, so that nothing which is later added to a run's record is published unseen.
    """

    os: str
    machine: str
    python: str
    driver: str | None
    cuda: str | None
    gpu: str | None
    compute_capability: str | None
    backend: str | None
    tensorrt: str | None
    packages: dict[str, str]

    @staticmethod
    def of(host: Environment) -> MachineSummary:
        """Picks the public fields from a run's environment."""
        return MachineSummary(
            os=host.os,
            machine=host.machine,
            python=host.python,
            driver=host.driver,
            cuda=host.cuda,
            gpu=host.gpu.model if host.gpu else None,
            compute_capability=host.gpu.compute_capability if host.gpu else None,
            backend=host.backend,
            tensorrt=host.tensorrt,
            packages=host.packages,
        )


class SelfTestReport(Struct, frozen=True):
    """Holds the content of self-test.json."""

    format: int
    pipeline: str
    machine: MachineSummary
    checks: tuple[SelfTestCheck, ...]


def is_report(path: Path) -> bool:
    """Tells whether a file is the result of an earlier self-test, and so may be overwritten."""
    try:
        msgspec.json.decode(path.read_bytes(), type=SelfTestReport)
    except (OSError, msgspec.DecodeError):
        return False
    return True


def anonymous(text: str, *folders: Path) -> str:
    """Removes paths, the GPU's UUID, and the names of the user and the host from a message."""
    known, names = {*map(str, folders), sys.prefix}, {platform.node()}
    with contextlib.suppress(KeyError, OSError, RuntimeError, ImportError):  # a container's user may have no name
        known.add(str(Path.home()))
        names.add(getpass.getuser())
    for folder in sorted(known, key=len, reverse=True):  # these may have spaces, where the pattern would stop
        text = text.replace(folder, "/folder") if len(folder) > 3 else text
    text = _UUID.sub("<uuid>", _PATH.sub("<path>", text))
    for name in sorted(filter(None, names), key=len, reverse=True):
        text = re.sub(rf"(?<![\w<]){re.escape(name)}(?!\w)", "<name>", text, flags=re.IGNORECASE)
    return text
