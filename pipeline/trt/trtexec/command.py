"""Turns a trtexec command line, of any version and from any shell, into the pipeline's settings."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from pipeline.core.errors import InputError
from pipeline.core.overrides import Overrides
from pipeline.core.units import format_shape, parse_shape


def _size(value: str) -> str:
    return f"{value}MiB" if re.fullmatch(r"[\d.]+", value) else value


def _level(value: str) -> str | None:
    return {"ampere+": "ampere_plus", "samecomputecapability": "same_compute_capability", "none": None}.get(
        value.lower(), value
    )


# A flag's key, and either the value that a bare flag stands for or how to read its value.
FLAGS: dict[str, tuple[str, object]] = {
    "onnx": ("model.onnx", str),
    "loadEngine": ("engine", str),
    "workspace": ("workspace", _size),
    "timingCacheFile": ("timing_cache", str),
    "noBuilderCache": ("timing_cache", None),
    "errorOnTimingCacheMiss": ("cache.strict", True),
    "builderOptimizationLevel": ("builder.optimization_level", int),
    "maxAuxStreams": ("builder.aux_streams", int),
    "hardwareCompatibilityLevel": ("builder.hardware_compatibility", _level),
    "versionCompatible": ("builder.version_compatible", True),
    "vc": ("builder.version_compatible", True),
    "computeCapabilities": ("builder.compute_capabilities", lambda value: value.split(",")),
    "runtimePlatform": ("builder.platform", lambda value: "windows" if value.lower().startswith("windows") else None),
    "device": ("builder.device", int),
    "verbose": ("builder.verbose", True),
    "warmUp": ("benchmark.warmup_ms", float),
    "duration": ("benchmark.duration_s", float),
    "iterations": ("benchmark.iterations", int),
    "streams": ("benchmark.streams", int),
    "infStreams": ("benchmark.streams", int),
    "useCudaGraph": ("benchmark.cuda_graph", True),
    "noCudaGraph": ("benchmark.cuda_graph", False),
    "noDataTransfers": ("benchmark.transfers", False),
    "includeDataTransfers": ("benchmark.transfers", True),
    "exportTimes": ("benchmark.export_times", True),
    "buildOnly": ("stages", ["parse", "build"]),
    "skipInference": ("stages", ["parse", "build"]),
}
_PROFILE_FILES = "every timed run writes profile.json and layers.json"
_NOT_NEEDED = {
    "explicitBatch": "the batch is always explicit",
    "stronglyTyped": "networks are always strongly typed",
    "saveEngine": "engines go to the store; `python -m pipeline export` copies one out",
    "percentile": "the 90th, 95th and 99th are always given",
    **dict.fromkeys(
        (
            "dumpProfile",
            "exportProfile",
            "dumpLayerInfo",
            "exportLayerInfo",
            "separateProfileRun",
            "profilingVerbosity",
        ),
        _PROFILE_FILES,
    ),
}
_INSTEAD = {
    "calib": "calibrate with calibration.data=",
    "batch": "implicit batches are gone; use batch= on a model with a dynamic batch",
    "maxBatch": "implicit batches are gone; use batch=[min,opt,max] on a model with a dynamic batch",
    "loadInputs": "give .npy or .npz files as verify.data=",
    **dict.fromkeys(("inputIOFormats", "outputIOFormats"), "inputs and outputs are all fp16 or all fp32, in chw"),
    "best": "it became fp16; tune=true tuning.precisions=[int8] calibration.data=... searches as --best does",
}
_PRECISIONS = ("int8", "fp8", "fp16", "bf16")
_CORNERS = {"minShapes": "min", "optShapes": "opt", "maxShapes": "max"}
_PLUGINS = ("plugins", "staticPlugins", "dynamicPlugins")


@dataclass
class Translation:
    """Holds the settings for a trtexec command, the flags that have no equivalent, and notes for the user."""

    settings: Overrides = field(default_factory=dict)
    not_carried: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def split(command: str) -> list[str]:
    """Splits a command into words as sh, cmd and PowerShell all would.

    Backslashes stay, since in a path they escape nothing.
    """
    text = re.sub(r"[\\^`]\r?\n", " ", command.rpartition("] # ")[2])
    words = []
    for word in re.findall(r"""(?:\\['" ]|"(?:\\"(?!\s|$)|[^"])*"|'[^']*'|[^\s])+""", text):
        if re.match(r"\d?>|\||&&|;", word):
            break
        words.append(
            re.sub(
                r"""\\([ '"])|"((?:\\"(?!$)|[^"])*)"|'([^']*)'""",
                lambda match: match[1] or match[2] or match[3] or "",
                word,
            )
        )
    return words


def _shapes(value: str) -> dict[str, str]:
    pairs = (text.rpartition(":") for text in value.split(","))
    shapes = {name.strip("\\'\" "): shape.strip("\\'\"") for name, _, shape in pairs}
    if "" in shapes:
        raise ValueError
    # A scalar has one possible shape, so it needs no setting.
    return {name: format_shape(parse_shape(shape)) for name, shape in shapes.items() if shape != "scalar"}


def _flags(arguments: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    """Returns the flags as names and values, and the words after the first flag that are neither."""
    flags: list[tuple[str, str]] = []
    strays = []
    for word in arguments:
        if word.startswith("--"):
            flags.append((word[2:].partition("=")[0], word.partition("=")[2]))
        elif flags and not flags[-1][1] and _takes_value(flags[-1][0]):
            flags[-1] = flags[-1][0], word
        elif flags:
            strays.append(word)
    if not flags:
        raise InputError(
            "that is not a trtexec command: it has no --flags.", 'write it as "trtexec --onnx=model.onnx --fp16".'
        )
    return flags, strays


def _takes_value(name: str) -> bool:
    """Tells whether a flag may be followed by a value, as any unknown flag might."""
    return callable(FLAGS[name][1]) if name in FLAGS else name not in (*_PRECISIONS, "noTF32", "best", "stronglyTyped")


def translate(arguments: list[str]) -> Translation:
    """Translates the words of a trtexec command."""
    flags, strays = _flags(arguments)
    result = Translation(not_carried=[f"{word}: it is no flag of trtexec's" for word in strays])
    profiles: dict[int, dict[str, dict[str, str]]] = {}
    number = 0
    timed: dict[str, str] = {}
    for name, value in flags:
        try:
            if name == "shapes":
                timed = _shapes(value)
            elif name == "profile":
                number = int(value)
            elif name in _CORNERS:
                for tensor, shape in _shapes(value).items():
                    profiles.setdefault(number, {}).setdefault(tensor, {})[_CORNERS[name]] = shape
            elif not _carry(name, value, result):
                flag = f"--{name}={value}" if value else f"--{name}"
                result.not_carried.append(f"{flag}: {_INSTEAD.get(name, 'it has no equivalent')}")
        except ValueError:
            raise InputError(f"cannot read --{name}={value}.", "check its value against trtexec --help.") from None
    _add_shapes(result, [profiles[number] for number in sorted(profiles)], timed)
    _add_precision(result, {name for name, _ in flags})
    return result


def _carry(name: str, value: str, result: Translation) -> bool:
    """Adds the setting for one flag to `result`. Returns False if the flag has no equivalent."""
    settings = result.settings
    if name in FLAGS:
        key, read = FLAGS[name]
        if callable(read) and not value:
            raise ValueError
        settings[key] = read(value) if callable(read) else read
    elif name in _NOT_NEEDED:
        result.notes.append(f"--{name} is not needed: {_NOT_NEEDED[name]}")
    elif name in _PLUGINS:
        settings.setdefault("builder.plugins", []).append(value)
    elif name == "memPoolSize":
        for pool, _, size in (part.partition(":") for part in value.split(",")):
            if pool == "workspace":
                settings["workspace"] = _size(size)
            else:
                result.not_carried.append(f"--memPoolSize={pool}:{size}: only the workspace pool has a key")
    elif name == "sparsity" and value in ("enable", "disable"):
        settings["builder.sparsity"] = value == "enable"
    elif name in ("inputIOFormats", "outputIOFormats") and set(value.split(",")) in ({"fp16:chw"}, {"fp32:chw"}):
        if settings.setdefault("casting.io", value[:4]) != value[:4]:
            return False
        result.notes.append(f"--{name} became casting.io, which covers both inputs and outputs")
    elif name == "layerPrecisions" and all(part.endswith(":fp32") for part in value.split(",")):
        settings["casting.keep_nodes"] = [part.rpartition(":")[0].strip("\\'\"") for part in value.split(",")]
    else:
        return name in (*_PRECISIONS, "noTF32")
    return True


def _complete_range(span: dict[str, str]) -> dict[str, str]:
    """Completes a shape range as trtexec does: a missing opt is max, or else min, and a missing end is opt."""
    opt = span.get("opt") or span.get("max") or span["min"]
    return {end: span.get(end, opt) for end in _CORNERS.values()}


def _add_shapes(result: Translation, profiles: list[dict[str, dict[str, str]]], timed: dict[str, str]) -> None:
    listed = [f"{name}:{shape}" for name, shape in timed.items()]
    if profiles:
        result.settings["model.profiles"] = [
            {name: _complete_range(span) for name, span in profile.items()} for profile in profiles
        ]
    if listed:
        result.settings["benchmark.shapes" if profiles else "shapes"] = listed


def _add_precision(result: Translation, names: set[str]) -> None:
    asked = [name for name in _PRECISIONS if name in names]
    asked += [precision for flag, precision in (("best", "fp16"), ("noTF32", "fp32")) if flag in names]
    if asked:
        result.settings["precision"] = asked[0]
    if asked and asked[0] in ("int8", "fp8"):
        result.notes.append(
            f"{asked[0]} needs calibration.data=, unless the model has Q/DQ nodes; the rest runs in fp16"
        )
    for other in asked[1:]:
        if other != asked[0] and not (other == "fp16" and asked[0] in ("int8", "fp8")):
            result.not_carried.append(
                f"--{other.replace('fp32', 'noTF32')}: an engine has one precision, here {asked[0]}"
            )
