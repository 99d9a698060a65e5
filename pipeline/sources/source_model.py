"""Describes the user's model as the stages see it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.config.preprocess import PreprocessSettings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.file_changes import FileChangeGuard
from pipeline.core.signature import shapes
from pipeline.core.signature.info import Branch, Interface, ModelInfo
from pipeline.core.signature.processing import PrePostProcessing
from pipeline.core.signature.shapes import Point, Profile, ProfileSetting
from pipeline.core.units import MIB, format_size
from pipeline.data.processor import Processor

if TYPE_CHECKING:
    import onnx_ir as ir

_ALWAYS_FITS_BYTES = 256 * MIB


@dataclass(frozen=True)
class OnnxFile:
    """Names an ONNX file by its content, and keeps its graph once that was read."""

    digest: str
    path: Path = field(compare=False)
    change_guard: FileChangeGuard | None = field(compare=False)
    loaded: list[ir.Model] = field(default_factory=list, compare=False)

    @staticmethod
    def at(path: Path, sha256: str, weights: dict[str, str]) -> OnnxFile:
        """Describes the file at a path. `weights` has the checksum of each external file, by its name."""
        sums = {path: sha256} | {path.parent / name: value for name, value in weights.items()}
        change_guard = FileChangeGuard(
            path, list(sums), lambda: "".join(map(files.sha256_of, sums)), known="".join(sums.values())
        )
        return OnnxFile(files.fingerprint([sha256, [*weights.values()]]) if weights else sha256, path, change_guard)

    def copy(self) -> ir.Model:
        """Returns the normalized graph, to edit. Copies share their weights."""
        from pipeline.graph.files.normalize import load_normalized

        if not self.loaded:
            self.loaded.append(load_normalized(self.path))
        return self.loaded[0].clone()


@dataclass(frozen=True)
class SourceModel:
    """Holds a model, with the shapes and the interface that were asked of it."""

    name: str = field(compare=False)
    file: OnnxFile  # its digest covers external weights
    info: ModelInfo
    profiles: tuple[Profile, ...]
    interface: Interface
    preprocess: PreprocessSettings
    pixel_inputs: tuple[str, ...]  # those that the engine takes as uint8 NHWC
    lowered: OnnxFile | None = None  # has the interface already
    framing: PrePostProcessing = field(default_factory=PrePostProcessing)
    branches: tuple[Branch, ...] = ()  # where an input picks one
    processor: Processor | None = None  # turns text and audio into its inputs
    # Where `file` was made by joining the user's files, these are they, in running order. Its digest covers theirs.
    joined_from: tuple[OnnxFile, ...] = field(default=(), compare=False)

    def graph(self) -> ir.Model:
        """Returns a graph to edit that TensorRT can take, with the interface that was asked for."""
        from pipeline.graph.interface.adapting import adapt

        return self.lowered.copy() if self.lowered else adapt(self.file.copy(), self.interface)

    @property
    def outputs(self) -> tuple[str, ...]:
        """Returns the outputs that were asked for, by the engine's names; none stands for all."""
        return tuple(self.info.renamed.get(name, name) for name in self.interface.outputs)

    @functools.cached_property
    def shape_tensors(self) -> frozenset[str]:
        """Returns the names of the inputs whose values decide shapes."""
        return frozenset(tensor.name for tensor in self.info.inputs if tensor.is_shape_tensor)

    @property
    def opt(self) -> Point:
        """Returns the opt shapes of the first profile."""
        return shapes.corner(self.profiles[0], "opt")

    def point_to_time(self, asked: ProfileSetting | None) -> Point:
        """Returns the shapes to benchmark: those that were asked for, or else the first opt."""
        if asked is None:
            return self.opt
        point = shapes.corner(shapes.resolve(self.info.inputs, [asked], None)[0][0], "opt")
        if not any(shapes.holds(profile, point) for profile in self.profiles):
            raise InputError(f"no profile allows benchmark.shapes {shapes.describe(point)}.", "widen the profile.")
        return point


def check_fits(what: str, size_bytes: int, gpu_bytes: int | None = None) -> None:
    """Raises InputError if this many bytes exceed the memory of the host or the GPU."""
    if size_bytes < _ALWAYS_FITS_BYTES:
        return
    import psutil

    for place, limit in (("this host", psutil.virtual_memory().total), ("the GPU", gpu_bytes)):
        if limit and size_bytes > limit:
            raise InputError(
                f"{what} would take {format_size(size_bytes)}, and {place} has {format_size(limit)} of memory.",
                "use smaller shapes or a smaller batch.",
            )


@dataclass(frozen=True)
class RewrittenModel:
    """Holds a model with the rewrites and then the forms that the settings ask for."""

    source: SourceModel
    rewrites: tuple[str, ...]
    forms: tuple[str, ...] = field(default=(), metadata={"keyed_only_if_set": True})

    @property
    def changes(self) -> tuple[str, ...]:
        """Returns the rewrites and the forms, as one list."""
        return (*self.rewrites, *self.forms)

    def apply(self) -> tuple[ir.Model, list[str]]:
        """Return a graph of one's own to edit, and the rewrites that matched something in it."""
        from pipeline.graph import rewrites
        from pipeline.graph.forms.catalog import apply_forms
        from pipeline.graph.lowering import explicit_padding

        source, model = self.source, self.source.graph()
        points = shapes.all_corners(source.profiles)
        explicit_padding.make_explicit(model, points, source.shape_tensors)
        model, matched = rewrites.apply(model, self.rewrites, points, source.shape_tensors)
        return apply_forms(model, self.forms, points, source.shape_tensors), matched

    def model(self) -> ir.Model:
        return self.apply()[0]
