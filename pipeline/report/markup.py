"""Renders hTML from the templates. Every value is escaped, and its control characters are spelled out."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket
from markupsafe import Markup

from pipeline.core import files
from pipeline.core.units import format_ms, format_size
from pipeline.report import conclusion, headline, notes, steps, text
from pipeline.report.charts import Axis, Plot


class _CompiledTemplates(jinja2.FileSystemBytecodeCache):
    """Caches compiled templates, since compiling takes far longer than rendering.

    Jinja keeps them in a temporary folder that only this user owns.
    """

    def dump_bytecode(self, bucket: Bucket) -> None:
        with contextlib.suppress(OSError):  # a full temporary folder costs time, not the report
            super().dump_bytecode(bucket)


def _shown(value: object) -> object:
    return "" if value is None else value if isinstance(value, Markup) else text.printable(value)


def is_report(path: Path) -> bool:
    """Returns whether a file is one of the pipeline's reports, by the start that every release has written."""
    with path.open("rb") as file:
        head = file.read(2048)
    return head.startswith(b"<!doctype html>") and b"default-src " in head and b"--ink:" in head


@functools.cache
def templates() -> jinja2.Environment:
    """Returns the pages' templates, each of which is loaded once in a process."""
    pages = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    with contextlib.suppress(OSError, RuntimeError):  # there is no such folder to be had
        pages.bytecode_cache = _CompiledTemplates(pattern="pipeline-%s.cache")
    pages.globals.update(text=text, headline=headline, steps=steps, conclusion=conclusion, notes=notes)
    pages.globals.update(ms=format_ms, size=format_size, Axis=Axis, Plot=Plot)
    return pages


def write_page(path: Path, template: str, **values: object) -> None:
    """Renders a template with these values into a file."""
    files.write_text(path, templates().get_template(template).render(values) + "\n")
