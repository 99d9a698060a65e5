"""Defines what the verify stage records."""

from __future__ import annotations

import math

from msgspec import Struct

from pipeline.core.record.build import RuntimeCacheUse, Workaround
from pipeline.core.record.step import Status
from pipeline.core.signature.shapes import Point

# The fix for `VerifyFacts.lacks_evidence`.
MORE_EVIDENCE = (
    "set verify.data= to inputs like those that the model will meet, with its objects and classes in them, and raise "
    "verify.batches if the data has more of them. If the task is wrong, set verify.task."
)


class Limits(Struct, frozen=True):
    """Records the limits that a check applied."""

    max_error: float
    rms_error: float
    mismatches: float
    min_agreement: float | None = None
    detector_slack: float = 1.0
    tie: float | None = None
    min_psnr_db: float | None = None
    min_cosine: float | None = None
    box_iou: float | None = None
    score_kept: float | None = None
    corner_rounding: float | None = None
    budget: bool = False
    max_drop: float | None = None
    asked: tuple[str, ...] = ()


class OutputCheck(Struct, frozen=True, omit_defaults=True):
    """Records one output's worst figures over all cases. A figure is None if it does not apply or is not finite."""

    name: str
    status: Status
    max_error: float | None = None
    rms_error: float | None = None
    max_abs_error: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None
    top5_agreement: float | None = None
    psnr_db: float | None = None
    iou: float | None = None
    detections: int | None = None
    detections_matched: float | None = None
    min_cosine: float | None = None  # of any one vector
    task: str | None = None
    summary: str | None = None
    guessed: bool = False  # the task is a guess, so the output was held to the limits of a plain tensor as well
    # These are against the source model's answers, with no near tie excused.
    span_agreement: float | None = None
    entity_f1: float | None = None
    word_error_rate: float | None = None
    label_error_rate: float | None = None  # where no vocabulary says what a word is
    pair_agreement: float | None = None  # share of the pairs of samples that keep their order
    relative_depth_error: float | None = None  # the mean over pixels and maps


class Score(Struct, frozen=True):
    """Records the user's own measure, of the source model and of what was checked. Higher is better."""

    name: str  # accuracy, mIoU, mAP or metric
    source: float
    found: float | None  # None if it is not finite
    samples: int

    @property
    def drop(self) -> float:
        """Returns how much lower the checked side scores than the source model."""
        return math.inf if self.found is None else self.source - self.found


class GeneratedText(Struct, frozen=True, omit_defaults=True):
    """Records what both sides generated for one sample. With no tokenizer, the texts are token ids."""

    sample: str  # the prompt, or the name of its file
    reference: str
    generated: str
    identical: bool  # token for token
    label: str | None = None  # from `verify.labels`


class GenerationCheck(Struct, frozen=True):
    """Records how a generative model's tokens compare with the source model's."""

    steps: int  # at which both sides were fed the source model's tokens
    same_tokens: int
    near_ties: int
    word_error_rate: float  # of the free run, against the source model's
    texts: tuple[GeneratedText, ...]


class Check(Struct, frozen=True, omit_defaults=True):
    """Records how the graph or the engine compares with the source model."""

    status: Status
    reason: str | None = None
    wants_gpu: bool = False
    summary: str | None = None  # the result in the terms of the model's task
    caveats: tuple[str, ...] = ()  # why a pass proves little, as clauses: "the inputs are synthetic"
    shortfalls: tuple[str, ...] = ()  # what the inputs had too few of to judge quantization, as clauses
    agreement: float | None = None  # share of the task's answers that are kept, near ties included
    scores: tuple[Score, ...] = ()
    max_error: float | None = None
    rms_error: float | None = None
    outputs: tuple[OutputCheck, ...] = ()
    failing_case: int | None = None
    worst_cases: tuple[int, ...] = ()  # up to three, worst first, whether or not they failed
    limit: str | None = None  # the key of `verify` that it failed; None if no setting would accept the result
    method: str | None = None
    reused: bool | None = None
    tolerance: Limits | None = None  # where it differs from the stage's
    runtime_cache: RuntimeCacheUse | None = None
    generation: GenerationCheck | None = None


UNKNOWN_GRAPHS = Check("skipped", "the graphs behind engine= are not known")


class CaseFacts(Struct, frozen=True):
    """Records the shapes and the kind of one case's inputs."""

    label: str
    shapes: Point
    real: bool


class Divergence(Struct, frozen=True):
    """Names the first node whose result differs from the source model's."""

    node: str
    op: str


class SuggestedFix(Struct, frozen=True):
    """Lists nodes that need more precision, and how to ask for that."""

    setting: str
    nodes: tuple[str, ...]
    override: str
    command: str


class VerifyFacts(Struct, frozen=True, omit_defaults=True):
    """Holds the results of the verify stage."""

    graph: Check
    engine: Check
    inputs: str | None = None  # real or synthetic
    cases: tuple[CaseFacts, ...] = ()
    tolerance: Limits | None = None
    samples_independent: bool | None = None  # None if no batch of different samples was run
    batch_first_outputs: tuple[str, ...] | None = None  # the source model's that have one row for each sample
    coverage: Coverage | None = None  # None for synthetic inputs
    lacks_evidence: str | None = None  # why a model that the pipeline quantized may not be exported, as a clause
    # After a failure
    failing_inputs: str | None = None
    first_divergence: Divergence | None = None
    repair: SuggestedFix | None = None
    workaround: Workaround | None = None


class Coverage(Struct, frozen=True):
    """Counts the samples of the user's data that were compared, scanned and left unread."""

    total: int  # samples in the data
    checked: int  # of those, the ones that were compared
    unread: int  # the others; where half is held out, they include those that calibration read
    picked: int = 0  # of the checked, those that were added for being extreme or of a rare class
    scanned: int = 0  # samples whose values were searched for extremes, which images are not
    surveyed: int = 0  # samples that the source model was run on to find rare answers
    held_out: bool = False  # calibration read the same data

    def describe(self) -> str:
        """Says what was compared and what was not, in a sentence."""
        if not self.unread:
            return f"all of the data was compared: {self.total:,} {'sample' if self.total == 1 else 'samples'}."
        picked = f", {self.picked:,} of them picked as extreme or rare" if self.picked else ""
        rest = "only scanned for extreme values" if self.scanned == self.total else "left unread"
        rest = "left to calibration or unread" if self.held_out else rest
        return (
            f"{self.checked:,} of the data's {self.total:,} samples were compared{picked}; "
            f"{self.unread:,} {'was' if self.unread == 1 else 'were'} {rest}. verify.batches draws more."
        )
