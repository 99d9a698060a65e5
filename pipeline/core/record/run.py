"""Defines the record of a whole run."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from pipeline.core.overrides import Values
from pipeline.core.record.advice import Finding, ProfileOverview
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.build import BuildFacts
from pipeline.core.record.export import ExportFacts
from pipeline.core.record.gate import GateFacts
from pipeline.core.record.gpu import Gpu
from pipeline.core.record.parse import ParseFacts
from pipeline.core.record.parts import PartsLayout
from pipeline.core.record.step import Note, Step
from pipeline.core.record.tuning import TuningFacts
from pipeline.core.record.verify import VerifyFacts


class Environment(Struct, frozen=True):
    """Records the host, its packages and its GPU."""

    os: str
    os_version: str
    machine: str
    host: str
    python: str
    driver: str | None
    cuda: str | None
    packages: dict[str, str]
    gpu: Gpu | None = None  # None unless the back end can use it
    backend: str | None = None
    tensorrt: str | None = None
    no_gpu: str | None = None


class RuntimeOptions(Struct, frozen=True):
    """Holds what `open_engine` needs to run the engine as this run did."""

    cache: str | None
    plugins: tuple[str, ...]
    cuda_graphs: bool
    streams: int


class Failure(Struct, frozen=True):
    """Records the error that ended a run, and its fix."""

    message: str
    fix: str


class RunRecord(Struct, frozen=True, omit_defaults=True):
    """Holds the content of run.json."""

    pipeline: str
    started: str
    status: Literal["passed", "incomplete", "failed", "interrupted"]
    exit_code: int
    seconds: float
    environment: Environment
    config: Values  # as it was given, so possibly not valid
    notes: tuple[Note, ...]
    parse: Step[ParseFacts]
    build: Step[BuildFacts]
    verify: Step[VerifyFacts]  # always has facts
    benchmark: Step[BenchmarkFacts]
    objective: float | None = None  # what a sweeper minimizes, in milliseconds
    profile: ProfileOverview | None = None
    advice: tuple[Finding, ...] | None = None
    runtime: RuntimeOptions | None = None
    tuning: Step[TuningFacts] | None = None
    gate: Step[GateFacts] | None = None
    export: Step[ExportFacts] | None = None
    error: Failure | None = None
    # A model in several parts has these too. The four stages above are then those of the whole model.
    layout: PartsLayout | None = None
    parts: dict[str, RunRecord] = {}  # each part's own record, in the order in which they were built
    part_of: str | None = None  # in a part's record, the name of the whole model
