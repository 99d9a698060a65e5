"""Declares what a model is verified on, and against which limits."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.config.options import existing_path, number, one_of, option, text, whole
from pipeline.core.errors import InputError

TASKS = (
    "classes",
    "tokens",
    "detections",
    "masks",
    "images",
    "embeddings",
    "spans",
    "entities",
    "transcripts",
    "rankings",
    "depth",
    "waveforms",
    "tensors",
)


def _task(value: Any) -> str | dict[str, str] | None:
    """Reads one task, or one for each output: {name: task}, or [name:task], in which any name can be typed."""
    if isinstance(value, Mapping):
        return {str(name): one_of(*TASKS)(task) for name, task in value.items()} or None
    if isinstance(value, list | tuple) or ":" in str(value):
        pairs = [str(entry).rpartition(":") for entry in (value if isinstance(value, list | tuple) else [value])]
        if not all(name for name, _, _ in pairs):
            raise ValueError("one task, or a task for each output: [logits:classes,features:embeddings]")
        return _task({name: task for name, _, task in pairs})
    return None if str(value).strip().lower() == "auto" else one_of(*TASKS)(value)


def _callable_name(value: Any) -> str:
    """Reads the name of a function. Only the verify stage loads its code."""
    name = text(value)
    if re.fullmatch(r"\w+(\.\w+)+", name) and not name.lower().endswith(".py"):
        name = ":".join(name.rsplit(".", 1))
    if not re.fullmatch(r".+:[^\W\d]\w*", name):
        raise ValueError("FILE.py:FUNCTION or MODULE:FUNCTION")
    return name


@dataclass(frozen=True)
class VerifySettings:
    """Holds the data, task and limits of verification."""

    data: Path | None = option(None, existing_path, "Real inputs, as for `calibration.data`; synthetic if null")
    batches: int | None = option(
        None,
        whole(1),
        "Batches to draw from the data; if null at least 8, and more for a fast model. Extreme samples are added",
    )
    seed: int = option(0, whole(0), "Seed of the synthetic inputs, and of the sample that is drawn from the data")
    task: str | dict[str, str] | None = option(
        None, _task, f"What the outputs are for, or `[output:task]`; inferred if null. Tasks: {', '.join(TASKS)}"
    )
    max_error: float | None = option(None, number(0), "Largest error allowed, relative to scale; by precision if null")
    rms_error: float | None = option(None, number(0), "The same for the root mean square error")
    min_agreement: float | None = option(None, number(0, 1), "Least share of answers kept, or least IoU, F1 or cosine")
    min_psnr_db: float | None = option(None, number(0), "Least PSNR of any image or audio clip")
    labels: Path | None = option(None, existing_path, "Ground truth: a folder for each class, a .npy file or COCO JSON")
    metric: str | None = option(None, _callable_name, "Your own measure, as `FILE.py:FUNCTION` or `MODULE:FUNCTION`")
    max_drop: float | None = option(None, number(0), "Most accuracy, mAP or metric to lose; 0.01 is one point")
    batch_check: str = option(
        "auto", one_of("auto", "fail", "warn"), "When samples mix: `fail`, `warn`, or `auto` (fail if `batch` is set)"
    )
    repair: str = option(
        "apply",
        one_of("apply", "suggest"),
        "`apply` the nodes that need more precision and go on, or only `suggest` them",
    )
    repair_trials: int = option(48, whole(0), "Most trials to locate and repair a failure; 0 turns that off")
    repair_budget_s: float | None = option(None, number(0), "Most seconds for that, no limit if null; 0 turns it off")

    def __post_init__(self) -> None:
        if self.max_drop is not None and not (self.labels or self.metric):
            raise InputError(
                "verify.max_drop cannot apply: there is nothing to measure a drop in.",
                "add verify.labels= or verify.metric=, or limit the change in answers with verify.min_agreement.",
            )
        if self.max_drop is not None and self.max_drop >= 1 and not self.metric:
            raise InputError(
                f"verify.max_drop={self.max_drop:g} cannot be passed, since accuracy and mAP run from 0 to 1.",
                f"for {self.max_drop:g} in a hundred, set verify.max_drop={self.max_drop / 100:g}.",
            )
        if self.labels and not self.inputs:
            raise InputError("verify.labels needs the inputs that it labels.", "add verify.data=PATH.")

    @property
    def inputs(self) -> Path | None:
        """Returns the path of the inputs. A folder for each class is the data as well as its labels."""
        return self.data or (self.labels if self.labels and self.labels.is_dir() else None)
