"""Writes junit.xml and summary.md, for CI systems to show."""

from __future__ import annotations

import re
from pathlib import Path
from xml.etree import ElementTree

from pipeline.core import files
from pipeline.core.record.run import RunRecord
from pipeline.report import conclusion, headline, notes, steps, text


def write(folder: Path, record: RunRecord) -> None:
    """Writes both files into the run's folder."""
    rows = [
        (name, status, "; ".join(lines))
        for name, status, lines in steps.stage_rows(record)
        if name != "gate" or not (record.gate and record.gate.facts)
    ]
    if record.gate and record.gate.facts:
        rows += [(f"gate: {check.name}", check.status, check.summary) for check in record.gate.facts.checks]
    if record.error and all(status != "failed" for _, status, _ in rows):
        rows.append(("run", "failed", record.error.message))
    title, statuses = text.printable(headline.title(record)), [status for _, status, _ in rows]
    counts = {"tests": len(rows), "failures": statuses.count("failed"), "skipped": statuses.count("skipped")}
    suite = ElementTree.Element("testsuite", {"name": title} | {key: str(value) for key, value in counts.items()})
    for name, status, words in rows:
        case = ElementTree.SubElement(suite, "testcase", classname=title, name=name)
        if status == "passed":
            ElementTree.SubElement(case, "system-out").text = text.printable(words)
        else:
            ElementTree.SubElement(case, "failure" if status == "failed" else "skipped", message=text.printable(words))
    files.write_bytes(folder / "junit.xml", ElementTree.tostring(suite, encoding="utf-8", xml_declaration=True))
    lines = [
        f"## {_escaped(title)}: {headline.outcome_words(record)}",
        "",
        "| Check | Status | Details |",
        "|---|---|---|",
    ]
    lines += [f"| {name} | {status} | {_escaped(words)} |" for name, status, words in rows]
    lines += [f"\n{note.level.capitalize()}: {_escaped(note.text)}" for note in notes.joined(record.notes)]
    lines.append(f"\n{_escaped(conclusion.sentence(record))}")
    files.write_text(folder / "summary.md", "\n".join(lines) + "\n")


def _escaped(words: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$@!]", lambda match: f"&#{ord(match[0])};", " ".join(text.printable(words).split()))
