"""Reads optimization profiles, and checks them against a model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import InputError, choices
from pipeline.core.overrides import override
from pipeline.core.signature.dims import Dims
from pipeline.core.signature.info import UNNAMED, ModelInfo, Shape, TensorInfo
from pipeline.core.system import shell_quote
from pipeline.core.units import format_shape, parse_shape

CORNERS = ("min", "opt", "max")
MOST_LISTED = 3  # inputs in an offer of shapes; more are given by the names of their dimensions
_PROFILE_FORM = "a list of profiles such as [{x: {min: 1x3x8x8, opt: 4x3x8x8, max: 8x3x8x8}}] or [{x: 1x3x8x8}]"


@dataclass(frozen=True)
class ShapeRange:
    """Holds an input's range of shapes, or a shape tensor's range of values."""

    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Sequence[int]) -> bool:
        """Tells whether a shape is within the range."""
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )


Profile = dict[str, ShapeRange]
Point = dict[str, Shape]  # one shape for each input; for a shape tensor, its values


@dataclass(frozen=True)
class NamedSizes:
    """Holds a profile that gives sizes by the names of dimensions. Inputs that it lists keep their own shapes."""

    dims: Dims
    inputs: Profile


ProfileSetting = Profile | NamedSizes


class MissingShapesError(InputError):
    """An input has no profile. The fix shows only the form, since sizes that work depend on the graph."""

    def __init__(self, tensor: TensorInfo, inputs: Sequence[TensorInfo], known: Point) -> None:
        self.inputs, self.known, self._wants_values = inputs, known, tensor.is_shape_tensor
        if tensor.is_shape_tensor:
            problem = "is a shape tensor: its values decide other shapes, and the profile gives no values for it"
        else:
            problem = f"has dynamic dimensions {format_shape(tensor.shape)} and no optimization profile"
        forms = [
            f"{other.name}:{'VALUES' if other.is_shape_tensor else 'SHAPE'}"
            for other in inputs
            if other.dynamic or other is tensor
        ]
        setting = {"dims": {"NAME": "SIZE"}} if len(forms) > MOST_LISTED else forms[0] if len(forms) == 1 else forms
        paste = shell_quote(override("shapes", setting))
        super().__init__(f"input '{tensor.name}' {problem}.", self.fix_with(paste))

    def __reduce__(self) -> tuple[type[InputError], tuple[str, str]]:
        return InputError, (self.message, self.fix)  # for a job in a process of its own

    def fix_with(self, paste: str) -> str:
        """Returns the fix that offers this override."""
        noun = "values" if self._wants_values else "sizes"
        fix = f"add {paste} with your own {noun}, or set model.profiles in the model's YAML."
        if self._wants_values:
            fix += " Values in a verify.data .npz serve too, and model.constants fixes them."
        return fix


def by_input(inputs: Sequence[TensorInfo], requested: ProfileSetting) -> Profile:
    """Spells a profile out input by input. A batch dimension that has no size is 1."""
    if not isinstance(requested, NamedSizes):
        return requested
    sizes, axes, spans = requested.dims.for_inputs(inputs), batch_axes(inputs), {}
    for tensor in (candidate for candidate in inputs if candidate.dynamic and not candidate.is_shape_tensor):
        columns = [(size,) * 3 if isinstance(size, int) else sizes.get(size, ()) for size in tensor.shape]
        if tensor.name in axes and not columns[axis := axes[tensor.name]]:
            columns[axis] = (1, 1, 1)
        if all(columns):
            spans[tensor.name] = ShapeRange(*zip(*columns, strict=True))
        elif tensor.name not in requested.inputs and not tensor.unread:
            name = tensor.shape[columns.index(())]
            raise InputError(
                f"dims gives no size for '{name}' of input '{tensor.name}', which is {format_shape(tensor.shape)}.",
                "give that input's shape beside dims." if name == UNNAMED else f"add '{name}' to dims.",
            )
    return spans | requested.inputs


def corner(profile: Profile, which: str) -> Point:
    """Returns a profile's min, opt or max."""
    return {name: getattr(span, which) for name, span in profile.items()}


def holds(profile: Profile, point: Mapping[str, Sequence[int]]) -> bool:
    """Tells whether a profile allows these shapes."""
    return all(span.holds(point[name]) for name, span in profile.items())


def is_fixed(profile: Profile) -> bool:
    """Tells whether a profile allows only one shape for each input."""
    return all(span.min == span.max for span in profile.values())


def missing_opt_profiles(profiles: Sequence[Profile]) -> list[Profile]:
    """Returns a fixed profile for each opt that has none."""
    at_opt = [{name: ShapeRange(*[span.opt] * 3) for name, span in profile.items()} for profile in profiles]
    return [profile for index, profile in enumerate(at_opt) if profile not in (*profiles, *at_opt[:index])]


def describe(point: Mapping[str, Sequence[int]]) -> str:
    """Formats shapes as `shapes=` takes them."""
    return ", ".join(f"{name}:{format_shape(shape)}" for name, shape in point.items())


def _read_span(value: Any) -> ShapeRange:
    if not isinstance(value, Mapping):
        return ShapeRange(*[parse_shape(value)] * 3)
    entries = {str(key).lower(): shape for key, shape in value.items()}
    if set(entries) == {"values"}:
        return _read_span(entries["values"])
    if set(entries) != set(CORNERS):
        raise ValueError(f"min, opt and max for each input: {_PROFILE_FORM}")
    return ShapeRange(*(parse_shape(entries[which]) for which in CORNERS))


def read_profile(value: Any) -> ProfileSetting:
    """Reads a profile by input, `{x: {min: ...}}`, by corner, `{min: {x: ...}}`, or by name, `{dims: {n: 1}}`."""
    if not isinstance(value, Mapping):
        raise ValueError(_PROFILE_FORM)
    if isinstance(dims := value.get("dims"), Mapping) and set(dims) not in ({*CORNERS}, {"values"}):
        return NamedSizes(
            Dims.read(dims), {str(name): _read_span(entry) for name, entry in value.items() if name != "dims"}
        )
    if set(value) == set(CORNERS) and all(isinstance(entry, Mapping) for entry in value.values()):
        names = dict.fromkeys(name for entry in value.values() for name in entry)
        value = {name: {which: value[which][name] for which in CORNERS if name in value[which]} for name in names}
    return {str(name): _read_span(entry) for name, entry in value.items()}


def read_shapes(value: Any) -> ProfileSetting:
    """Reads `shapes=`, which is `name:1x3x8x8`, a list of those, or a profile."""
    if isinstance(value, Mapping):
        return read_profile(value)
    profile = {}
    for entry in value if isinstance(value, list | tuple) else str(value).split(","):
        name, _, shape = str(entry).strip().rpartition(":")
        if not name or name.strip("'\"") in profile:
            raise ValueError("name:1x3x8x8, or a list with each input once: [ids:1x128,mask:1x128]")
        profile[name.strip("'\"")] = _read_span(shape)
    return profile


def read_batch(value: Any) -> Shape:
    """Reads `batch=` as its min, opt and max."""
    form = "a positive number, or [min,opt,max] in rising order"
    try:
        sizes = parse_shape(value)
    except ValueError:
        raise ValueError(form) from None
    sizes = sizes * 3 if len(sizes) == 1 else sizes
    if len(sizes) != 3 or not 0 < sizes[0] <= sizes[1] <= sizes[2]:
        raise ValueError(form)
    return sizes


def batch_axes(inputs: Sequence[TensorInfo]) -> dict[str, int]:
    """Returns each input's dynamic batch axis: the one named like a batch, or else a dynamic first axis."""
    named = {
        tensor.name: axis
        for tensor in inputs
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, str) and "batch" in size.lower()
    }
    first = {
        tensor.name: 0
        for tensor in inputs
        if tensor.shape and isinstance(tensor.shape[0], str) and (not named or tensor.shape[0] == UNNAMED)
    }
    return first | named


def with_size(shape: Sequence[Any], axis: int, size: int) -> Shape:
    """Returns the shape with another size on one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def batch_size(inputs: Sequence[TensorInfo], point: Point) -> int:
    """Returns the number of samples in one query."""
    for name, axis in batch_axes(inputs).items():
        return point[name][axis]
    leading = {point[tensor.name][0] for tensor in inputs if len(tensor.shape) > 1}
    return max(leading.pop(), 1) if len(leading) == 1 else 1


def zeros_stand_for_unknown(info: ModelInfo, profiles: Sequence[ProfileSetting], batch: Shape | None) -> bool:
    """Tells whether the file's input sizes of 0 are placeholders, as some exporters write them, and not real sizes.

    They are if the user gives another size for one, or if a model with weights would have no data to apply them to.
    """
    empty = [tensor for tensor in info.inputs if 0 in tensor.shape]
    if not empty:
        return False
    if batch and any(tensor.shape[0] == 0 for tensor in empty):
        return True
    for profile in profiles:
        spans = profile.inputs if isinstance(profile, NamedSizes) else profile
        for tensor in (tensor for tensor in empty if tensor.name in spans):
            if any(declared == 0 < size for declared, size in zip(tensor.shape, spans[tensor.name].max, strict=False)):
                return True
    return info.parameters > 0 and all(tensor in empty for tensor in info.inputs if len(tensor.shape) > 1)


def resolve(
    inputs: Sequence[TensorInfo], profiles: Sequence[ProfileSetting], batch: Shape | None
) -> tuple[tuple[Profile, ...], bool]:
    """Returns complete, checked profiles that cover every input, and whether the batch was defaulted to 1."""
    axes = batch_axes(inputs)
    if batch and not axes and any(tensor.shape[:1] * 3 != batch for tensor in inputs if len(tensor.shape) > 1):
        raise _static_batch(inputs)
    if batch and not axes and all(len(tensor.shape) < 2 for tensor in inputs):
        raise _static_batch(inputs)
    resolved: list[Profile] = []
    defaulted = False
    for requested in [by_input(inputs, entry) for entry in profiles] or [{}]:
        _check_names(inputs, requested)
        _check_complete(inputs, requested, axes)
        defaulted |= batch is None and any(name not in requested for name in axes)
        profile = {
            tensor.name: _span(tensor, requested.get(tensor.name), axes.get(tensor.name), batch) for tensor in inputs
        }
        profile |= _unread_spans(inputs, requested, profile)
        _check_shared_names(inputs, profile)
        if profile not in resolved:
            resolved.append(profile)
    return tuple(resolved), defaulted


def _unread_spans(inputs: Sequence[TensorInfo], requested: Profile, profile: Profile) -> Profile:
    """Returns ranges for the inputs that nothing reads.

    TensorRT holds dimensions of one name equal, in an input that nothing reads too.
    """
    free = [tensor for tensor in inputs if tensor.unread and tensor.name not in requested]

    def columns(tensor: TensorInfo) -> list[tuple[int | str, Shape]]:
        span = profile[tensor.name]
        return list(zip(tensor.shape, zip(span.min, span.opt, span.max, strict=True), strict=False))

    named = dict(
        pair for tensor in inputs if tensor not in free and not tensor.is_shape_tensor for pair in columns(tensor)
    )
    named.pop(UNNAMED, None)
    sized = {
        tensor.name: [named.get(label, sizes) for label, sizes in columns(tensor)] for tensor in free if tensor.dynamic
    }
    return {name: ShapeRange(*zip(*axes, strict=True)) for name, axes in sized.items()}


def _static_batch(inputs: Sequence[TensorInfo]) -> InputError:
    fixed = ", ".join(f"'{tensor.name}' is {format_shape(tensor.shape)}" for tensor in inputs)
    return InputError(
        f"batch cannot be set: the model's batch dimension is static ({fixed}).",
        "add model.free_batch=true, leave batch out, or export the model with a dynamic first dimension.",
    )


def _check_names(inputs: Sequence[TensorInfo], requested: Profile) -> None:
    names = [tensor.name for tensor in inputs]
    for name in requested:
        if name not in names:
            raise InputError(f"the model has no input '{name}'.", choices(name, names))


def _check_complete(inputs: Sequence[TensorInfo], profile: Profile, axes: Mapping[str, int]) -> None:
    def needs_more(tensor: TensorInfo) -> bool:
        free = (axis for axis, size in enumerate(tensor.shape) if isinstance(size, str))
        return not tensor.unread and any(axis != axes.get(tensor.name) for axis in free)

    for tensor in inputs:
        if tensor.name not in profile and (tensor.is_shape_tensor or needs_more(tensor)):
            raise MissingShapesError(tensor, inputs, corner(profile, "opt"))


def _span(tensor: TensorInfo, requested: ShapeRange | None, axis: int | None, batch: Shape | None) -> ShapeRange:
    if requested is None:
        corners = [tuple(1 if isinstance(size, str) else size for size in tensor.shape)] * 3
    else:
        corners = [requested.min, requested.opt, requested.max]
    for shape in corners:
        _check_shape(tensor, shape, axis)
    if batch and axis is not None and not tensor.is_shape_tensor:
        corners = [with_size(shape, axis, size) for shape, size in zip(corners, batch, strict=True)]
    span = ShapeRange(*corners)
    if not span.holds(span.opt):
        listed = ", ".join(f"{which} {format_shape(shape)}" for which, shape in zip(CORNERS, corners, strict=True))
        raise InputError(
            f"the profile of '{tensor.name}' is out of order: {listed}.", "make min <= opt <= max in every dimension."
        )
    return span


def _check_shape(tensor: TensorInfo, shape: Shape, batch_axis: int | None) -> None:
    if tensor.is_shape_tensor:
        count = tensor.shape[0] if tensor.shape else 1
        if len(shape) != count:
            raise InputError(
                f"shape tensor '{tensor.name}' takes {count} values, not {len(shape)}.",
                "give its values in the profile, not its shape.",
            )
    elif len(shape) != len(tensor.shape) or any(
        size < (axis == batch_axis) or (isinstance(fixed, int) and size != fixed)
        for axis, (size, fixed) in enumerate(zip(shape, tensor.shape, strict=True))
    ):
        raise InputError(
            f"{format_shape(shape)} does not fit input '{tensor.name}', which is {format_shape(tensor.shape)}.",
            "keep the model's fixed dimensions, and give a size for each dynamic one; that of a batch is at least 1.",
        )


def _check_shared_names(inputs: Sequence[TensorInfo], profile: Profile) -> None:
    for which in CORNERS:
        seen: dict[str, tuple[str, int]] = {}
        for tensor in inputs:
            for label, size in zip(tensor.shape, getattr(profile[tensor.name], which), strict=False):
                if isinstance(label, str) and label != UNNAMED:
                    other, other_size = seen.setdefault(label, (tensor.name, size))
                    if other_size != size:
                        raise InputError(
                            f"dimension '{label}' is {other_size} in '{other}' but {size} in '{tensor.name}' "
                            f"({which}).",
                            "give dimensions that share a name the same size.",
                        )


def all_corners(profiles: Sequence[Profile]) -> list[Point]:
    """Returns each distinct min, opt and max of the profiles."""
    points = [corner(profile, which) for profile in profiles for which in CORNERS]
    return [point for index, point in enumerate(points) if point not in points[:index]]
