"""Records a few calls of a generative model's parts, for each part's own check and calibration.

A call of the decoder holds its whole cache. So the source model's text is fed as a prompt, in which one call covers
many tokens, and only as many calls are kept as fit a budget of bytes.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.core.record.generation import INPUT_IDS, GenerationLayout
from pipeline.core.units import MIB
from pipeline.data.recorded_calls import RecordedCall
from pipeline.job_context import JobContext
from pipeline.parts import recording
from pipeline.parts.fixed_cache_graphs import FixedCacheGraphs
from pipeline.runtime.generation import loop
from pipeline.runtime.generation.cpu_runner import CpuStepRunner, RunGraph
from pipeline.runtime.generation.prompts import Prompt
from pipeline.runtime.generation.step_runner import DECODER, ENCODER, SAMPLER
from pipeline.verify.generation import reference as references
from pipeline.verify.generation.reference import GenerationReference
from pipeline.verify.generation.source import ReferenceSpec

_BATCH_BYTES, _FURTHER_BYTES, _CALIBRATION_BYTES = 256 * MIB, 512 * MIB, 1024 * MIB
_Calls = Iterator[tuple[str, RecordedCall]]


@dataclass(frozen=True)
class _RecordingSpec:
    graphs_digest: str
    reference: ReferenceSpec
    calibrates: bool
    graphs: FixedCacheGraphs = field(compare=False)


def record(graphs: FixedCacheGraphs, spec: ReferenceSpec, context: JobContext, *, calibrates: bool) -> dict[str, Path]:
    """Returns a folder of calls for each part, by its name."""

    def calls() -> _Calls:
        reference = references.get_or_create(spec, context)
        context.progress("recording the parts' inputs", 0, None)
        with _recorder(graphs, reference) as recorder:
            yield from _calibration_calls(recorder) if calibrates else _verify_calls(recorder)

    return recording.record(_RecordingSpec(graphs.entry.digest, spec, calibrates, graphs), calls, context)


class _CallRecorder:
    """Runs the fixed-cache graphs on the CPU, and keeps their inputs."""

    def __init__(self, layout: GenerationLayout, runs: Mapping[str, RunGraph], reference: GenerationReference) -> None:
        self.layout, self.reference, self._runs = layout, reference, runs

    def run(self, numbers: Sequence[int], *, with_step: bool = True) -> _Calls:
        """Runs some sequences as a batch, and yields the encoder's call, the first and last chunks, and a step."""
        kept: dict[str, tuple[str, Mapping[str, np.ndarray]]] = {}

        def run_encoder(feeds: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
            kept["input"] = ENCODER, feeds
            return self._runs[ENCODER](feeds)

        def run_decoder(feeds: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
            chunk = "last chunk" if "first chunk" in kept else "first chunk"
            kept["step" if feeds[INPUT_IDS].shape[1] == 1 else chunk] = DECODER, feeds
            return self._runs[DECODER](feeds)

        sequences = [self.reference.index.sequences[number] for number in numbers]
        texts = [(*sequence.prompt, *sequence.tokens) for sequence in sequences]
        splits = [max(len(text) - (2 if with_step else 1), 1) for text in texts]
        loop.teacher_force(
            CpuStepRunner(self.layout, run_decoder, run_encoder if ENCODER in self._runs else None),
            [
                Prompt(text[:split], self.reference.prompt(number).encoder_inputs)
                for number, text, split in zip(numbers, texts, splits, strict=True)
            ],
            [text[split:] for text, split in zip(texts, splits, strict=True)],
        )
        place = sequences[0].place + (f" and {len(numbers) - 1} more" if numbers[1:] else "")
        for name, (part, feeds) in kept.items():
            call = RecordedCall(
                f"{place}, {name}", dict(feeds), real=self.is_real, samples=len(numbers), fresh=len(numbers)
            )
            yield part, call

    @property
    def is_real(self) -> bool:
        """Tells whether the sequences come from the user's data."""
        return self.reference.spec.data is not None


@contextlib.contextmanager
def _recorder(graphs: FixedCacheGraphs, reference: GenerationReference) -> Iterator[_CallRecorder]:
    from pipeline.graph.execution import cpu

    with contextlib.ExitStack() as stack:
        parts = [name for name in graphs.inputs if name != SAMPLER]
        runs = {name: stack.enter_context(cpu.open_file(graphs.path(name))) for name in parts}
        yield _CallRecorder(graphs.layout, runs, reference)


def _size_bytes(calls: Sequence[tuple[str, RecordedCall]]) -> int:
    return sum(array.nbytes for _, call in calls for array in call.feeds.values())


def _verify_calls(recorder: _CallRecorder) -> _Calls:
    """Yields the calls for the sequence that reaches the cache's end, for the samples, and for the sampler."""
    from pipeline.graph.generation.token_choice import sampler_examples

    layout, reference = recorder.layout, recorder.reference
    yield from (alone := list(recorder.run([len(reference.index.sequences) - 1])))
    rows = min(2 ** int(math.log2(max(_BATCH_BYTES / _size_bytes(alone), 1))), layout.max_batch)
    first, *others = (
        range(len(reference.generated))[start:][:rows] for start in range(0, len(reference.generated), rows)
    )
    yield from recorder.run(first)
    # The ranges are measured on these calls, and a single token can overflow.
    yield from _within(_FURTHER_BYTES, (recorder.run(numbers, with_step=False) for numbers in others))
    for batch in sorted({1, layout.max_batch}):
        for number, feeds in enumerate(sampler_examples(layout.vocabulary_size, batch), 1):
            label = f"random scores {number} in a batch of {batch}"
            yield SAMPLER, RecordedCall(label, feeds, real=recorder.is_real, samples=batch, fresh=batch)


def _calibration_calls(recorder: _CallRecorder) -> _Calls:
    return _within(_CALIBRATION_BYTES, (recorder.run([number]) for number in range(len(recorder.reference.generated))))


def _within(budget_bytes: int, runs: Iterable[_Calls]) -> _Calls:
    """Yields the calls of one run after another, and starts none once their inputs are over the budget."""
    for run in runs:
        yield from (calls := list(run))
        if (budget_bytes := budget_bytes - _size_bytes(calls)) < 0:
            return
