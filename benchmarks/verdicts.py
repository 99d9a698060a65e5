"""Checks that verdicts are right in both directions: python -m benchmarks.verdicts [--engines]

`healthy` runs the pipeline in fp16 at its default limits, with repair off, and none may fail. `damaged` spoils weights
and outputs by seed, and none that changed the task's answer may pass. `narrow` spoils one class, flag or channel of
made-up outputs. With --engines, which needs a GPU, the first two judge real engines too, and each engine's verdict must
be the same as its graph's. Exits 1 if any verdict is wrong.
"""

from __future__ import annotations

import argparse
import io
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import pipeline
from benchmarks import architectures, damage, narrow_damage, trained
from pipeline.core import files
from pipeline.data.input_cases import Case
from pipeline.graph.execution import cpu
from pipeline.graph.execution.synthetic import Arrays
from pipeline.graph.files.normalize import load_normalized
from pipeline.verify import verdict_rules
from pipeline.verify.metrics.output_origins import find_output_origins
from pipeline.verify.metrics.tensor_errors import TOLERANCES

SMALL = ("yolov5n", "ultraface", "mediapipe", "super_resolution")  # these need no download
_SAMPLES = {"resnet50": 12, "distilgpt2": 4, "detr": 6, "yolov5n": 6, "super_resolution": 3}
# The share of the answer that must change for a case to count as damaged. int8 is allowed a budget of 0.05.
_CHANGED = {"fp16": 0.02, "int8": 0.08}
_NARROW_SEEDS = 25
_WORKS = ("healthy", "damaged", "narrow")


@dataclass(frozen=True)
class Outcome:
    """Records one verdict, and whether it was wrong."""

    work: str
    model: str
    what: str
    wrong: str | None  # "false pass", "false failure", "disagreement" or "not run"
    says: str


def _outcome(work: str, model: str, what: str, verdict: tuple[str, str], *, should: str) -> Outcome:
    status, says = verdict
    wrong = None if status == should else {"passed": "false pass", "failed": "false failure"}.get(status, "not run")
    return Outcome(work, model, what, wrong, says)


def _samples(name: str) -> int:
    return _SAMPLES.get(name, 12)


def _run(folder: Path, *overrides: str) -> dict[str, Any]:
    settings = ("precision=fp16", "verify.repair_budget_s=0", f"engines_dir={(folder / 'store').as_posix()}")
    return pipeline.run(*settings, *overrides, folder=folder / "run").record


def _verdict(record: dict[str, Any], *, engines: bool) -> tuple[str, str]:
    """Returns a check's status and its words. A run that never came to the check is neither passed nor failed."""
    check = record["stages"]["verify"].get("engine" if engines else "graph") or {}
    figures = f"; max error {check['max_error']:.2g}, RMS {check['rms_error']:.2g}" if "rms_error" in check else ""
    words = check.get("reason") or check.get("summary") or record.get("error")
    return check.get("status", "not run"), f"{words}{figures}"


def _on_real_data(name: str, batches: int) -> list[str]:
    model = trained.MODELS[name]
    return [*model.overrides(), f"verify.data={model.data('held_out').as_posix()}", f"verify.batches={batches}"]


def healthy(name: str, is_trained: bool, options: argparse.Namespace) -> list[Outcome]:
    """Verifies a sound model in fp16, which must pass."""
    if is_trained:
        overrides = _on_real_data(name, options.samples or 2 * _samples(name))
    else:
        overrides = [f"model.onnx={architectures.export(name, options.architectures, small=True).as_posix()}"]
    with files.scratch_folder() as folder:
        record = _run(folder, *overrides, "stages=[parse,build,verify]" if options.engines else "stages=[verify]")
    what, graph = "trained" if is_trained else "random weights", _verdict(record, engines=False)
    outcomes = [_outcome("healthy fp16 graph", name, what, graph, should="passed")]
    if options.engines:
        engine = _verdict(record, engines=True)
        outcomes.append(_outcome("healthy fp16 engine", name, what, engine, should="passed"))
        if {graph[0], engine[0]} <= {"passed", "failed"}:
            wrong = None if graph[0] == engine[0] else "disagreement"
            outcomes.append(Outcome("graph against engine", name, what, wrong, f"graph {graph[0]}, engine {engine[0]}"))
    return outcomes


def narrow(index: int, options: argparse.Namespace) -> list[Outcome]:
    """Checks one scenario of narrow damage over many seeds."""
    make, outcomes = narrow_damage.SCENARIOS[index], []
    for (precision, error), seed in itertools.product(narrow_damage.ROUNDING.items(), range(_NARROW_SEEDS)):
        scenario = make(error, np.random.default_rng(seed))
        for work, actual, should in (("rounding", scenario.healthy, "passed"), ("damage", scenario.damaged, "failed")):
            check = scenario.check(actual, precision)
            verdict = check.status, f"{check.reason or check.summary}"
            title = f"narrow {work}, at {precision}'s limits"
            outcomes.append(_outcome(title, make.__name__, f"seed {seed}", verdict, should=should))
    return outcomes


def _outputs(path: Path, feeds: Sequence[Arrays]) -> list[Arrays]:
    with cpu.open_file(path) as run:
        return [run(sample) for sample in feeds]


def _damages(name: str, feeds: Sequence[Arrays], expected: Sequence[Arrays]) -> Iterator[tuple[str, list[Arrays]]]:
    for seed in range(20 if name in SMALL else 5):
        with files.scratch_folder() as folder:
            what = damage.damage_weights(trained.MODELS[name].onnx, folder / "m.onnx", np.random.default_rng(seed))
            yield what, _outputs(folder / "m.onnx", feeds)
    for what, spoil in damage.SPOILS[name].items():
        for step in (1, 2, len(expected)):
            actual = [{key: array.copy() for key, array in outputs.items()} for outputs in expected]
            for index in range(0, len(actual), step):
                spoil(actual[index], np.random.default_rng([step, index]))
            yield f"{what} in 1 of every {step} samples", actual


def damaged(name: str, options: argparse.Namespace) -> list[Outcome]:
    """Checks damaged outputs directly with the rules, under fp16's limits and under int8's."""
    model = trained.MODELS[name]
    feeds = list(model.feeds("held_out", _samples(name)))
    cases, expected = (
        [Case(f"sample {n}", {}, sample, True) for n, sample in enumerate(feeds)],
        _outputs(model.onnx, feeds),
    )
    measures, outcomes = (
        verdict_rules.choose_metrics(cases, expected, find_output_origins(load_normalized(model.onnx))),
        [],
    )
    for what, actual in _damages(name, feeds, expected):
        share = damage.changed_share(name, expected, actual)
        for precision in (key for key, least in _CHANGED.items() if share >= least):
            check = verdict_rules.VerdictRules(measures, TOLERANCES[precision]).check(
                cases, expected, ({0: outputs} for outputs in actual)
            )
            says = f"{share:.0%} changed: {check.reason or check.summary}"
            work = f"damaged, at {precision}'s limits"
            outcomes.append(_outcome(work, name, what, (check.status, says), should="failed"))
    return outcomes


def damaged_engine(name: str, seed: int, options: argparse.Namespace) -> list[Outcome]:
    """Builds an engine from damaged weights, and verifies it as `engine=` against the sound model."""
    model = trained.MODELS[name]
    with files.scratch_folder() as folder:
        what = damage.damage_weights(model.onnx, path := folder / "m.onnx", np.random.default_rng(seed))
        feeds = list(model.feeds("held_out", _samples(name)))
        if (share := damage.changed_share(name, _outputs(model.onnx, feeds), _outputs(path, feeds))) < _CHANGED["fp16"]:
            return []
        np.save(data := folder / "data.npy", np.concatenate([sample[model.input] for sample in feeds]))
        on_data = (*model.overrides(), f"verify.data={data.as_posix()}", f"verify.batches={len(feeds)}")
        built = _run(folder / "a", *on_data, f"model.onnx={path.as_posix()}", "stages=[parse,build]")
        plan = Path(built["stages"]["build"]["engine"]).as_posix()
        status, says = _verdict(_run(folder / "b", *on_data, f"engine={plan}", "stages=[verify]"), engines=True)
    return [_outcome("damaged fp16 engine", name, what, (status, f"{share:.0%} changed: {says}"), should="failed")]


def cpu_seconds(checkout: Path, overrides: Sequence[str]) -> float:
    """Returns the CPU seconds of a whole command that verifies from an empty store, with its children."""
    with files.scratch_folder() as folder:
        command = [sys.executable, "-m", "pipeline", *overrides, "precision=fp16", "stages=[verify]"]
        before = os.times()
        variables = os.environ | {"PYTHONPATH": str(checkout.resolve())}
        subprocess.run([*command, "engines_dir=store"], cwd=folder, env=variables, capture_output=True, check=True)
        return sum(os.times()[2:4]) - sum(before[2:4])


def _many_images(folder: Path) -> list[str]:
    """Writes as many files as ImageNet's validation set, in as many folders."""
    noise = np.random.default_rng(0).integers(0, 256, (320, 320, 3), np.uint8)
    Image.fromarray(noise).save(image := io.BytesIO(), "JPEG")
    for label in range(1000):
        (folder / str(label)).mkdir()
        for index in range(50):
            (folder / str(label) / f"{index}.jpg").write_bytes(image.getvalue())
    return [*_on_real_data("mediapipe", 8), f"verify.data={folder.as_posix()}"]


def _compare_speed(other: Path) -> None:
    print("\n| Verifying 8 batches | CPU seconds | The other checkout's | Ratio |\n|---|---|---|---|")
    checkouts = (Path(pipeline.__file__).parents[1], other)
    with files.scratch_folder() as folder:
        works = {name: _on_real_data(name, 8) for name in SMALL} | {"mediapipe, of 50,000 images": _many_images(folder)}
        for name, overrides in works.items():
            this_s, other_s = np.min(
                [[cpu_seconds(checkout, overrides) for checkout in checkouts] for _ in range(7)], axis=0
            )
            print(f"| {name} | {this_s:.2f} | {other_s:.2f} | {this_s / other_s:.2f} |", flush=True)


def _jobs(options: argparse.Namespace) -> list[tuple[Any, ...]]:
    """Returns each job as a function and its first arguments."""
    names = (SMALL if options.engines else list(trained.MODELS)) if options.models is None else options.models
    for name in names:  # made once, before the workers want them
        _on_real_data(name, 1)
    jobs: list[tuple[Any, ...]] = []
    if "healthy" in options.only:
        jobs += [(healthy, name, False) for name in options.untrained]
        jobs += [(healthy, name, True) for name in names]
    if "damaged" in options.only:
        jobs += [(damaged, name) for name in names]
        jobs += [(damaged_engine, name, seed) for seed in range(4) for name in names if options.engines]
    if "narrow" in options.only:
        jobs += [(narrow, index) for index in range(len(narrow_damage.SCENARIOS))]
    return jobs


def _print_table(outcomes: Sequence[Outcome]) -> None:
    kinds = ("false pass", "false failure", "disagreement", "not run")
    print("\n| Work | Cases | False passes | False failures | Disagreements | Not run |\n|---|---|---|---|---|---|")
    for work in sorted({outcome.work for outcome in outcomes}):
        wrong = [outcome.wrong for outcome in outcomes if outcome.work == work]
        print(f"| {work} | {len(wrong)} | {' | '.join(str(wrong.count(kind)) for kind in kinds)} |")


def _use_own_temporary_folder(parent: Path) -> None:
    """Gives a worker its own GPU lock, which lives there. Nothing is timed, so workers need not take turns."""
    tempfile.tempdir = os.environ["TMPDIR"] = os.environ["TEMP"] = tempfile.mkdtemp(dir=parent)


def main() -> int:
    """Runs the chosen checks, and returns 1 if any verdict was wrong."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=_WORKS, default=_WORKS)
    parser.add_argument("--models", nargs="*", choices=list(trained.MODELS), help="of the trained models, only these")
    parser.add_argument(
        "--untrained", nargs="*", choices=architectures.ALL, default=architectures.ALL, help="of the others, only these"
    )
    parser.add_argument("--engines", action="store_true", help="build and run real engines, of the small models")
    parser.add_argument("--samples", type=int, help="for each healthy trained model; 6 to 24 by default")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=np.inf, help="start no more jobs after this long")
    parser.add_argument("--architectures", type=Path, default=trained.FOLDER, help="where those are exported to")
    parser.add_argument("--against", type=Path, help="another checkout, to compare the time that verifying takes")
    parser.add_argument("--out", type=Path, default=Path("outputs") / "benchmark-verdicts")
    options, start, outcomes = parser.parse_args(), time.monotonic(), list[Outcome]()
    spawn = multiprocessing.get_context("spawn")
    with (
        files.scratch_folder() as scratch,
        ProcessPoolExecutor(options.workers, spawn, _use_own_temporary_folder, (scratch,)) as pool,
    ):
        started = {pool.submit(*job, options): job for job in _jobs(options)}
        for future in as_completed(started):
            if future.cancelled() or future.exception():
                function, subject, *_ = started[future]
                why = "it was not started in time" if future.cancelled() else repr(future.exception())
                results = [Outcome(function.__name__, str(subject), "", "not run", why)]
            else:
                results = future.result()
            outcomes += results
            for outcome in (each for each in results if each.wrong or each.work.startswith("healthy")):
                words = (outcome.wrong or "right", outcome.work, outcome.model, outcome.what, outcome.says)
                print(f"{time.monotonic() - start:.0f} s", *words, sep=" | ", flush=True)
            report = {"format": 2, "engines": options.engines, "outcomes": outcomes}
            files.write_json(options.out / "results.json", report)
            for waiting in started if time.monotonic() > start + options.seconds else ():
                waiting.cancel()
    _print_table(outcomes)
    print(f"\nThat took {time.monotonic() - start:.0f} s in {options.workers} processes.")
    if options.against:
        _compare_speed(options.against)
    return int(any(outcome.wrong for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
