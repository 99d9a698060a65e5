"""Decides the inputs that ranges are measured on, and that a model is verified on."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from pipeline.config import budget
from pipeline.config.precision import QUANTIZED
from pipeline.config.settings import Settings
from pipeline.core.record.verify import Coverage
from pipeline.data.user_data import UserData
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs
from pipeline.sources.source_model import SourceModel, check_fits

if TYPE_CHECKING:
    from collections.abc import Callable

    from pipeline.data.batching import DataLoader, Half, SampleOrigin
    from pipeline.data.input_cases import Case
    from pipeline.sources.data_scans import DataScan

_BATCHES = 8
_SAMPLES_FOR_A_BUDGET = 64
_SAMPLES_FOR_A_SCORE = 256
_LEAST_SAMPLES_TO_SEARCH = 32
_LEAST_PICKED = 8
# Each column of a table is judged against its own scale, which takes several rows. A tiny model can afford them.
_SYNTHETIC_ROWS = 8
_TINY_BYTES = 1 << 20
# Work is counted in multiply-adds, of which a CPU core does a few times 1e10 in a second.
_WORK_OF_THE_CHECK = 2 * 10**10
_WORK_OF_THE_SURVEY = 10**11
_WORK_OF_AN_IMAGE_BYTE = 1000  # to decode it
_MOST_CHECKED_BATCHES = 256
_MOST_SURVEYED_BATCHES = 10_000
_MOST_SURVEYED_SAMPLES = 50_000


@dataclass(frozen=True)
class Samples:
    """Decides the cases, which are made on first use."""

    source: SourceModel
    data: UserData | None
    batches: int
    seed: int
    peak_bytes: int = field(compare=False)  # of running the source model
    context: JobContext = field(compare=False, repr=False)
    least_samples: int = 0
    more_if_fast: bool = False
    # A file of labels shows which classes are rare. With a folder for each class, this is the data itself.
    labels: UserData | None = None
    half: Half | None = None  # set where the data is calibration.data, and there is no other to verify on
    after: Samples | None = None  # whose samples are left out
    calibration: Callable[[], UserData] | None = field(default=None, compare=False)  # where it differs from the data

    @staticmethod
    def of(settings: Settings, source: SourceModel, peak_bytes: int, context: JobContext) -> Samples:
        """Returns the samples that the settings ask to verify on."""
        # Precisions that are ranked by their errors must all be verified on the same samples.
        rivals = budget.searched_precisions(settings) if budget.seeks_accuracy(settings) else ()
        verify, quantized = settings.verify, not {settings.precision, *rivals}.isdisjoint(QUANTIZED)
        calibrated_on = settings.calibration.data if quantized else None
        path, held_out = verify.inputs or calibrated_on, bool(calibrated_on and not verify.inputs)
        if held_out:
            context.note("verify.data is not set, so half of calibration.data is held out to verify on.")
        elif path and path == calibrated_on:
            context.warn("verify.data is calibration.data, so the model is verified on what it was calibrated on.")
        least_samples = (
            _SAMPLES_FOR_A_SCORE if verify.labels or verify.metric else _SAMPLES_FOR_A_BUDGET if quantized else 0
        )
        data = context.data_at(path, verify.labels) if path else None
        labels = None
        if verify.labels:
            labels = data if verify.labels.is_dir() else UserData.of_file(verify.labels)
        calibration_path = calibrated_on if calibrated_on != path else None
        return Samples(
            source,
            data,
            batches=verify.batches or _BATCHES,
            seed=verify.seed,
            peak_bytes=peak_bytes,
            context=context,
            least_samples=least_samples if data and not verify.batches else 0,
            more_if_fast=not verify.batches,
            labels=labels,
            half="held_out" if held_out else None,
            calibration=functools.partial(context.data_at, calibration_path, None) if calibration_path else None,
        )

    @property
    def held_out(self) -> bool:
        """Returns whether calibration must leave half of its data to verification."""
        return self.half is not None

    @property
    def are_recorded(self) -> bool:
        """Tells whether the cases are the calls of one part of a larger model, whose own check is yet to come."""
        return self.data is not None and self.data.listing.is_recording

    @property
    def are_real(self) -> bool:
        """Tells whether the cases come from the user's data."""
        return any(case.real for case in self.cases) if self.are_recorded else self.data is not None

    @property
    def cases(self) -> list[Case]:
        """Returns the drawn samples first, then the picked and the stretched ones, then the profiles' other shapes."""
        return self._selection[0]

    @property
    def coverage(self) -> Coverage | None:
        """Returns how much of the data the cases hold, or None without data."""
        return self._selection[1]

    @property
    def warnings(self) -> tuple[str, ...]:
        """Returns what was wrong with the data that the cases were made from."""
        return self._selection[2]

    def for_search(self) -> Samples | None:
        """Returns other samples for a search to try its candidates on, so that the verdict stays a test.

        They have `labels` only if they come from the same data. None means that the user gave no others.
        """
        if not self.coverage:
            return None
        if self.half:
            return replace(self, half="calibration") if self.coverage.total > 1 else None
        rest = replace(self, after=self) if self.coverage.unread >= _LEAST_SAMPLES_TO_SEARCH else None
        if self.calibration and not (rest and self.labels):
            return replace(self, data=self.calibration(), labels=None)
        return rest

    @functools.cached_property
    def _selection(self) -> tuple[list[Case], Coverage | None, tuple[str, ...]]:
        from pipeline.data import input_cases
        from pipeline.data.batching import DataLoader
        from pipeline.data.branch_cases import on_every_branch
        from pipeline.data.recorded_calls import recorded_cases
        from pipeline.graph.vision.images import image_inputs

        check_fits("running the model on the CPU at the profile's max", self.peak_bytes)
        if self.data and self.are_recorded:
            return list(recorded_cases(self.data.listing.path, self.source.info.inputs)), None, ()
        model, real, reader, coverage = pixel_inputs.with_frame_inputs(self.source), list["Case"](), None, None
        images = image_inputs(model.info.inputs, model.opt, model.preprocess)
        warnings: list[str] = []
        if self.data:
            taken = (
                frozenset(origin for case in self.after.cases for origin in case.origins) if self.after else frozenset()
            )
            reader = DataLoader(
                self.data.listing,
                model.info.inputs,
                model.opt,
                model.preprocess,
                warnings.append,
                seed=self.seed,
                excluded=taken,
                processor=model.processor,
                profiles=model.profiles,
            )
            real, coverage = self._from_data(self.data, reader)
            if self.half:
                real += input_cases.stretched_cases([case for case in real if not case.picked], images, self.seed)
        declared = {
            name: image
            for name, image in images.items()
            if model.preprocess.declares_range or name in model.pixel_inputs
        }
        tiny = self.peak_bytes + 4 * model.info.parameters <= _TINY_BYTES
        rows = _SYNTHETIC_ROWS if tiny and any(len(tensor.shape) == 2 for tensor in model.info.outputs) else 0
        invented = input_cases.SyntheticInputs(model.info.inputs, declared, self.seed, least_samples=rows)
        all_cases = input_cases.with_corners(real, model.profiles, invented, reader)
        all_cases = on_every_branch(all_cases, model.info.inputs, self.source.branches, self.seed)
        return (
            [pixel_inputs.with_frames(self.source, case) for case in all_cases],
            coverage,
            tuple(dict.fromkeys(warnings)),
        )

    def _from_data(self, data: UserData, whole: DataLoader) -> tuple[list[Case], Coverage]:
        """Draws a fair sample, and adds the extreme and the rare samples that it missed."""
        from pipeline.data import input_cases
        from pipeline.data.data_files import interleave
        from pipeline.sources import data_scans

        model, reader = pixel_inputs.with_frame_inputs(self.source), replace(whole, half=self.half)
        scan, size = data_scans.scan(data, reader, self.context), reader.batch_size or 1
        work = self._work_of_a_batch(scan, size) if self.more_if_fast and scan.samples > self.batches * size else None
        cheap = min(_MOST_CHECKED_BATCHES, _WORK_OF_THE_CHECK // work) if work else 0
        draw = input_cases.SamplingPlan(
            self.batches, self.least_samples, input_cases.output_bytes(model.info, model.opt), cheap
        )
        if not (drawn := input_cases.drawn_cases(reader, model.profiles, draw)):
            drawn = input_cases.drawn_cases(whole, model.profiles, draw)
            whole.warn("calibration.data has one sample, so the model is verified on what it was calibrated on.")
        seen = {origin for case in drawn for origin in case.origins}
        candidates, surveyed = [scan.extremes], 0
        if len(seen) < scan.samples:
            if self.labels and self.labels is not data:
                candidates.append(data_scans.rare_by_label(data, self.labels, reader, self.context).places)
            affordable = _WORK_OF_THE_SURVEY // work if work and data_scans.class_outputs(self.source) else 0
            if (batches := min(affordable, _MOST_SURVEYED_BATCHES, _MOST_SURVEYED_SAMPLES // size)) > 2 * len(drawn):
                survey = data_scans.find_rare_answers(
                    self.source, data, replace(reader, excluded=frozenset()), batches, self.context
                )
                candidates, surveyed = [*candidates, survey.places], survey.surveyed
        taken = seen | reader.excluded
        missed = [
            [origin for origin in data_scans.origins(data, places) if origin not in taken] for places in candidates
        ]
        room = -(-max(_LEAST_PICKED, len(seen) // 2) // size) * size  # whole batches
        chosen: list[SampleOrigin] = list(itertools.islice(dict.fromkeys(interleave(missed)), room))
        in_this_half = reader.in_half(chosen)
        # Reading the damaged files is what warns of them.
        picked = input_cases.picked_cases(
            reader, model.profiles, [*in_this_half, *data_scans.origins(data, scan.damaged)]
        )
        # A search must not see the verdict's samples.
        outside = [origin for origin in chosen if origin not in in_this_half and self.half == "held_out"]
        others = input_cases.picked_cases(reader, model.profiles, outside)
        added = len({origin for case in picked + others for origin in case.origins})
        # An extreme sample of the other half must not overflow either, but it is no evidence, as calibration saw it.
        picked += [replace(case, fresh=0, origins=()) for case in others]
        checked = len(seen) + added
        return drawn + picked, Coverage(
            total=scan.samples,
            checked=checked,
            unread=scan.samples - checked,
            picked=added,
            scanned=scan.scanned,
            surveyed=surveyed,
            held_out=self.held_out,
        )

    def _work_of_a_batch(self, scan: DataScan, size: int) -> int:
        from pipeline.sources import data_scans

        decoding = _WORK_OF_AN_IMAGE_BYTE * scan.image_bytes * size // scan.samples
        return max(1, data_scans.multiply_adds_per_batch(self.source, self.context) + decoding)
