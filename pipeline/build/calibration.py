"""Provides the calibration ranges for int8 and fp8: from data, from a file, or from an earlier run in the store."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec.structs import replace

from pipeline.cache import keys, plans
from pipeline.cache.entries import Store, StoreEntry
from pipeline.config.precision import CALIBRATED, CalibrationSettings
from pipeline.config.preprocess import PreprocessSettings
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values, override
from pipeline.data.user_data import UserData
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs
from pipeline.sources.source_model import RewrittenModel, SourceModel

if TYPE_CHECKING:
    from pipeline.graph.execution.synthetic import Arrays

FORMAT = 1
FILE = "ranges.json"
_PERCENTILE = 99.999


class CalibrationRanges(msgspec.Struct, frozen=True):
    """Holds the calibration range of each tensor, as ranges.json stores them."""

    format: int
    ranges: dict[str, Annotated[float, msgspec.Meta(ge=0, lt=1e38)]]
    model: str | None = None
    method: str | None = None
    precision: str | None = None  # which `skip_nodes` are for
    skip_nodes: tuple[str, ...] = ()
    entry: str | None = None  # their key, if they came from the store
    means: dict[str, list[Annotated[float, msgspec.Meta(gt=-1e38, lt=1e38)]]] = {}
    measured_under: Values | None = None  # see `conditions_of`; None in a file from before these were recorded
    families: tuple[str, ...] = ()  # where in the store they were the newest, if the run had no data and no file

    @property
    def digest(self) -> str:
        """Returns a digest of the numbers alone, wherever they came from."""
        return files.fingerprint([self.ranges, self.means])


@dataclass(frozen=True)
class CalibrationData:
    """Says which of the user's samples calibration reads."""

    data: UserData
    batches: int  # at most
    hold_out: bool  # half of the samples are left for verification


@dataclass(frozen=True)
class CalibrationSpec:
    """Holds all that decides the result of a calibration, and so its key in the store."""

    graph: RewrittenModel
    data: UserData
    method: str
    percentile: float
    batches: int
    hold_out: bool


@dataclass(frozen=True)
class StoredRanges:
    """Holds ranges from the store, and whether they have only ever failed verification."""

    entry: StoreEntry
    ranges: CalibrationRanges
    failed: bool  # every verification of them on real data has


@dataclass(frozen=True)
class _RangesMetadata:
    model: str
    method: str


def get_or_create(
    graph: RewrittenModel,
    precision: str,
    calibration: CalibrationSettings,
    context: JobContext,
    *,
    hold_out: bool = False,
) -> CalibrationRanges | None:
    """Returns the calibration ranges, or None if no activation is to be quantized.

    With `hold_out`, half of the samples are left for verification.
    """
    if precision not in CALIBRATED or graph.source.info.precision in CALIBRATED:
        if precision != "int4" and (calibration.data or calibration.ranges or calibration.skip_nodes):
            context.note("nothing is calibrated: that is only for precision=int8, fp8 or int4 on a float model.")
        return None
    methods, percentile = _methods(precision, calibration), calibration.percentile or _PERCENTILE
    if methods[0] != "percentile" and percentile != _PERCENTILE:
        context.note(f"calibration.percentile has no effect on calibration.method={methods[0]}.")
    if calibration.ranges:
        ranges = _from_file(calibration.ranges, graph.source)
    elif calibration.data:
        data = context.data_at(calibration.data, None)
        spec = CalibrationSpec(
            graph, data, methods[0], percentile=percentile, batches=calibration.batches, hold_out=hold_out
        )
        family = f"{_family(graph, spec.method, percentile)}-"
        stored = keys.get_or_create(
            context.store,
            "ranges",
            spec,
            _RangesMetadata,
            lambda folder: _calibrate(spec, folder, context),
            prefix=family,
        )
        ranges = replace(read(stored.entry.folder / FILE), entry=stored.entry.key)
    else:
        families = tuple(_family(graph, method, percentile) for method in methods)
        ranges = _from_store(graph.source, precision, families, context)
    earlier = ranges.skip_nodes if ranges.precision in (None, precision) else ()
    if earlier:
        context.note(f"{len(earlier)} of the nodes stay in fp16, as in the run that these ranges come from.")
    return replace(ranges, precision=precision, skip_nodes=tuple(dict.fromkeys((*earlier, *calibration.skip_nodes))))


def data_for_weights(settings: Settings, context: JobContext, *, hold_out: bool) -> CalibrationData | None:
    """Returns the samples that int4 fits its rounding to, or None if there are none or the precision is another."""
    options = settings.calibration
    if settings.precision != "int4" or not options.data:
        return None
    return CalibrationData(context.data_at(options.data, None), options.batches, hold_out)


def _methods(precision: str, calibration: CalibrationSettings) -> list[str]:
    """Returns the method to calibrate by, then any others whose stored ranges will do."""
    if calibration.method or calibration.percentile:
        return [calibration.method or "percentile"]
    # fp8 rounds small and large values alike, so clipping gains it nothing.
    return ["mse", "percentile", "minmax"] if precision == "int8" else ["minmax", "mse", "percentile"]


def _family(graph: RewrittenModel, method: str, percentile: float) -> str:
    source = graph.source
    return keys.calibration_family(
        source.file.digest,
        source.interface,
        outputs=source.outputs,
        lowered_digest=source.lowered.digest if source.lowered else None,
        rewrites=graph.changes,
        method=method,
        percentile=percentile,
    )


def conditions_of(source: SourceModel) -> Values:
    """Returns what decides the ranges besides the model's file and the data: how the model is fed.

    A setting at its default is left out, so that a new setting leaves earlier ranges usable.
    """
    preprocess = {
        f"model.preprocess.{name}": value
        for name, value in vars(source.preprocess).items()
        if value != getattr(PreprocessSettings, name)
    }
    constants = {"model.constants": source.interface.constants} if source.interface.constants else {}
    sizes = {f"the size of a sample of {name}": shape[1:] for name, shape in source.opt.items() if shape[1:]}
    processor = {"the digest of model.processor": source.processor.digest} if source.processor else {}
    return files.plain(preprocess | constants | sizes | processor)


def read(path: Path) -> CalibrationRanges:
    """Reads a ranges.json."""
    files.check_format(saved := files.read_json(path), FORMAT, path)
    try:
        return msgspec.convert(saved, CalibrationRanges)
    except msgspec.ValidationError:
        fix = f"give the {FILE} from an int8 or fp8 run's folder."
        raise InputError(f"'{path}' holds no calibration ranges.", fix) from None


def _mismatch(ranges: CalibrationRanges, source: SourceModel) -> str | None:
    """Returns why these ranges do not hold for this model as it is fed now, or None if they do."""
    if ranges.model != source.file.digest:
        return "were measured on another model, or on other weights"
    if (then := ranges.measured_under) is None:
        return _pixel_mismatch(ranges, source)
    now = conditions_of(source)

    def shown(conditions: Values, name: str) -> str:
        return override(name, conditions[name]).removeprefix(f"{name}=") if name in conditions else "its default"

    differences = [
        f"{name} was {shown(then, name)} and is now {shown(now, name)}"
        for name in then | now
        if then.get(name) != now.get(name)
    ]
    return f"were measured under other settings: {'; '.join(differences)}" if differences else None


def _pixel_mismatch(ranges: CalibrationRanges, source: SourceModel) -> str | None:
    """Checks ranges that do not record their settings: their image inputs must span what `model.preprocess` gives."""
    preprocess = source.preprocess
    white = 255 * (preprocess.scale or 1 / 255)
    channels = zip(itertools.cycle(preprocess.mean), preprocess.std * len(preprocess.mean))
    peak = max(abs(pixel - mean) / std for mean, std in channels for pixel in (0, white))
    for name, shape in source.opt.items():
        is_image = len(shape) == 4 and not {shape[1], shape[3]}.isdisjoint((1, 3, 4))
        if is_image and not 0.5 * peak <= (seen := ranges.ranges.get(name, peak)) <= 1.01 * peak:
            return f"have '{name}' reach {seen:.3g}, where model.preprocess makes images reach {peak:.3g}"
    return None


def _from_file(path: Path, source: SourceModel) -> CalibrationRanges:
    """Reads the user's file. One that names no model is their own work, and is taken as it is."""
    ranges = read(path)
    if ranges.model and (mismatch := _mismatch(ranges, source)):
        raise InputError(
            f"the ranges in '{path}' {mismatch}.", "calibrate again, with calibration.data=PATH in place of this file."
        )
    return replace(ranges, entry=None, families=())


def in_store(store: Store, families: Sequence[str], precision: str) -> Iterator[StoredRanges]:
    """Yields the stored ranges of these families in turn, each family's newest first. Nothing is written."""
    for entry in (entry for family in families for entry in store.entries("ranges", family)):
        if entry.damage():
            continue
        verdicts = plans.verdicts(entry)
        verdicts = [verdict for verdict in verdicts if verdict.get("precision") == precision] or verdicts
        passes = [verdict for verdict in verdicts if verdict.get("graph") == "passed"]
        latest = passes[-1] if passes else {}
        ranges = replace(
            read(entry.folder / FILE),
            entry=entry.key,
            precision=latest.get("precision"),
            skip_nodes=tuple(latest.get("skip_nodes", ())),
        )
        yield StoredRanges(entry, ranges, failed=bool(verdicts) and not passes)


def _from_store(
    source: SourceModel, precision: str, families: tuple[str, ...], context: JobContext
) -> CalibrationRanges:
    """Returns the newest ranges that hold for this model as it is fed, and that have not only failed verification."""
    objections = []
    for stored in in_store(context.store, families, precision):
        if objection := _mismatch(stored.ranges, source) or ("failed verification" if stored.failed else None):
            objections.append(objection)
        elif context.store.get("ranges", stored.entry.key):
            host, created = stored.entry.manifest["host"], stored.entry.manifest["created"]
            context.note(f"using the ranges that were calibrated on {host}, {created[:10]}.")
            return replace(stored.ranges, measured_under=conditions_of(source), families=families)
    passed_over = f" The ranges in the store are not used, as they {objections[0]}." if objections else ""
    raise InputError(
        f"precision={precision} needs real inputs to calibrate on, and none were given.{passed_over}",
        "add calibration.data=PATH (.npy, .npz or a folder of images), or calibration.ranges=<an earlier "
        f"run's {FILE}>.",
    )


def read_batches(source: SourceModel, samples: CalibrationData, warn: Callable[[str], None]) -> Iterator[Arrays]:
    """Reads the calibration data as inputs of the source model."""
    from pipeline.data import batching
    from pipeline.data.padding import SequencePadding
    from pipeline.data.recorded_calls import recorded_cases

    listing = samples.data.listing
    if listing.is_recording:
        return (case.feeds for case in recorded_cases(listing.path, source.info.inputs))
    fed = pixel_inputs.with_frame_inputs(source)
    reader = batching.DataLoader(
        listing, fed.info.inputs, fed.opt, fed.preprocess, warn=warn, processor=fed.processor, profiles=fed.profiles
    )
    padding = SequencePadding(fed.info.inputs, fed.processor)
    taken = itertools.islice(batching.calibration_batches(reader, hold_out=samples.hold_out), samples.batches)
    fitted = (padding.in_a_profile(feeds, fed.profiles) or feeds for feeds in taken) if fed.processor else taken
    return (pixel_inputs.source_feeds(source, feeds) for feeds in fitted)


def _calibrate(spec: CalibrationSpec, folder: Path, context: JobContext) -> _RangesMetadata:
    from pipeline.graph.precision import calibrate, quantize
    from pipeline.sources import inspection, source_model

    source = spec.graph.source
    source_model.check_fits("running the model on the CPU", inspection.peak_bytes(source, context))
    context.progress("calibrating", 0, None)
    model = quantize.prepared(spec.graph.model())
    names = quantize.worth_calibrating(model)

    warn = functools.cache(context.warn)  # the data is read twice
    batches = functools.partial(read_batches, source, CalibrationData(spec.data, spec.batches, spec.hold_out), warn)
    calibrated = (
        calibrate.calibrate(model, names, batches, spec.method, spec.percentile)
        if names
        else calibrate.CalibrationResult({})
    )
    means = {name: list(channel_means) for name, channel_means in calibrated.means.items()}
    measured = CalibrationRanges(FORMAT, dict(calibrated.ranges), source.file.digest, spec.method, means=means)
    files.write_json(folder / FILE, replace(measured, measured_under=conditions_of(source)))
    return _RangesMetadata(source.name, spec.method)
