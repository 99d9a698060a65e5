"""Writes the sentence that ends a run: what was made, what was checked, and what to do next."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pipeline.core.record.run import RunRecord
from pipeline.core.record.step import NOT_SELECTED
from pipeline.report import headline, part_rows
from pipeline.report.text import listed, short

_FAILURES = {
    "verify": "verification failed",
    "tuning": "tuning failed",
    "benchmark": "the benchmark failed",
    "gate": "it did not pass the gate",
    "export": "the export failed",
}
_UNVERIFIED = "finished without verifying an engine"
_JOB_OUTCOMES = {
    "failed": "failed",
    "passed": "passed",
    "incomplete": _UNVERIFIED,
    "unverified": _UNVERIFIED,
    "current": "had a current export",
}


def sentence(record: RunRecord) -> str:
    """Sums up a run for someone who reads nothing else."""
    if record.status == "interrupted":
        return "The run was interrupted; the same command continues with what the store already has."
    if record.status == "failed":
        return f"{_failure(record)}; see the error above."
    if headline.export_state(record) == "current":
        next_step = _next_step(record) if record.verify.wants_gpu else "there is nothing to do"
        return f"{_what_was_built(record)}; {next_step}."
    if record.part_of:
        return f"{_what_was_built(record)}; {_checked(record)}; the verdict that counts is that of the whole model."
    return f"{_what_was_built(record)}; {_checked(record)}; {_next_step(record)}."


def of_sweep(outcomes: Sequence[str]) -> str:
    """Sums up a sweep, from the `headline.outcome` of each job."""
    counts = Counter(_JOB_OUTCOMES.get(outcome, "did not finish") for outcome in outcomes)
    in_order = dict.fromkeys((*_JOB_OUTCOMES.values(), *counts))
    parts = [f"{counts[words]} {words}" for words in in_order if counts[words]]
    actions = {"failed": "see the errors above", "incomplete": "verify on a host with a suitable GPU"}
    todo = ", and ".join(action for outcome, action in actions.items() if outcome in outcomes)
    jobs = "1 job" if len(outcomes) == 1 else f"{len(outcomes)} jobs"
    return f"Of {jobs}, {listed(parts)}" + (f"; {todo}." if todo else ".")


def _has_engine(record: RunRecord) -> bool:
    return bool(record.build.facts and record.build.facts.engine_bytes is not None)


def _export_folder(record: RunRecord) -> str | None:
    """Returns the folder of the export that this run wrote, or found current."""
    is_there = headline.export_state(record) in ("written", "replaced", "current")
    return short(record.export.facts.folder) if is_there and record.export and record.export.facts else None


def _what_was_built(record: RunRecord) -> str:
    build, folder = record.build.facts, _export_folder(record)
    if headline.export_state(record) == "current":
        return f"Built nothing, because the export in {folder} is current"
    if build is None:
        return "Parsed the model and built nothing"
    if record.layout:
        if not part_rows.has_engines(record):
            return "Built no engine, so the whole model runs on onnxruntime"
        if not _has_engine(record):
            return "Prepared the parts' graphs but built no engine"
        action = f"{'Reused' if build.reused else 'Built'} the model as {part_rows.engines(record)}"
        return f"{action} and exported it to {folder}" if folder else action
    precision = "" if build.precision == "native" else f"{build.precision} "
    if not build.engine:
        return f"Prepared the {precision}graph but built no engine"
    if not build.onnx:
        action = "Took the engine that engine= names"
    else:
        action = f"Reused the stored {precision}engine" if build.reused else f"Built the {precision}engine"
    return f"{action} and exported it to {folder}" if folder else action


def _failure(record: RunRecord) -> str:
    if part := part_rows.failed_part(record):
        return f"Part '{part}' failed"
    failed = next((name for name in _FAILURES if (step := getattr(record, name)) and step.status == "failed"), None)
    if not _has_engine(record) and headline.export_state(record) != "current":
        return "The engine was not verified" if record.config.get("engine") else "No engine was built"
    return f"{_what_was_built(record)}, but {_FAILURES.get(failed or '', 'the run stopped')}"


def _checked(record: RunRecord) -> str:
    verify, deciding = record.verify.facts, headline.deciding_check(record)
    if not (verify and deciding):
        return "nothing was verified"
    subject, check = deciding
    match = f"{'it' if subject == 'engine' else 'its graph'} matches the source model on {verify.inputs} inputs"
    if doubts := [caveat for caveat in check.caveats if "synthetic" not in caveat]:
        match += f" (which proves little, because {' and '.join(doubts)})"
    if subject == "engine" or not _has_engine(record):
        return match
    return f"{match}, but the engine itself was not run"


def _next_step(record: RunRecord) -> str:
    verify, deciding, folder = record.verify.facts, headline.deciding_check(record), _export_folder(record)
    data = None
    if verify and deciding and verify.inputs != "real":
        data = "verify.data= set to real inputs"
    elif verify and deciding and (deciding[1].caveats or verify.lacks_evidence):
        data = "more or better inputs in verify.data="
    if record.verify.reason == NOT_SELECTED or (not _has_engine(record) and record.build.reason == NOT_SELECTED):
        return f"next, add {'verify' if _has_engine(record) else 'build and verify'} to stages="
    if record.verify.wants_gpu or record.build.wants_gpu:
        # A current export is left alone, so the same command alone would verify nothing.
        how = f"run the same command with engine={folder}" if folder else "run the same command"
        return f"next, {how} on a host with a suitable GPU" + (
            f", {'and' if folder else 'with'} {data}" if data else ""
        )
    if data:
        return f"next, run it again with {data}"
    if not (deciding and deciding[0] == "engine"):
        return "next, verify it on a host with a suitable GPU"
    if record.parse.facts and record.parse.facts.untrained:
        return "its weights are random, so next give a model of your own with model.onnx="
    is_supplied = bool(record.build.facts and not record.build.facts.onnx and not record.layout)
    return "it is ready to deploy" if folder or is_supplied else "next, add export.to=FOLDER to export it"
