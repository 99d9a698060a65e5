"""Works out which builder options this back end honours, and where the engine can run."""

from __future__ import annotations

import dataclasses
import platform

from pipeline.config.builder import BuilderSettings
from pipeline.core import system
from pipeline.core.errors import InputError
from pipeline.trt.capabilities import LEAST_CAPABILITY, RTX_CAPABILITIES, has_precision
from pipeline.trt.environment import Host


def honoured(options: BuilderSettings, host: Host, precision: str) -> tuple[BuilderSettings, list[str]]:
    """Return the options less those that this back end has no use for, and a note on each of those."""
    portable, here = host.can.portable_engines, (host.gpu.compute_capability,) if host.gpu else ()
    capabilities = (options.compute_capabilities if portable else ()) or here
    if lacking := [capability for capability in capabilities if not has_precision(capability, precision)]:
        least, generation = LEAST_CAPABILITY[precision]
        raise InputError(
            f"a GPU of compute capability {lacking[0]} has no {precision}: that needs {least} ({generation}) or later.",
            "use precision=fp16" + (" or int8." if precision == "fp8" else "."),
        )
    if portable:
        unused = {
            "hardware_compatibility": "; see builder.compute_capabilities",
            "platform": ", whose engines run on both Windows and Linux",
        }
        targets = options.compute_capabilities or _default_targets(here, precision)
        kept = dataclasses.replace(options, hardware_compatibility=None, platform=None, compute_capabilities=targets)
    else:
        unused = {"compute_capabilities": ", which builds for the GPU at hand"}
        cross = options.platform if options.platform != system.OS_NAME else None
        kept = dataclasses.replace(options, compute_capabilities=(), platform=cross)
    ignored = (name for name in unused if getattr(options, name))
    return kept, [f"builder.{name} has no effect on {host.can.title}{unused[name]}." for name in ignored]


def _default_targets(here: tuple[str, ...], precision: str) -> tuple[str, ...]:
    """Choose the GPUs to build for. TensorRT-RTX's default leaves out Turing, and has some with no fp8."""
    if precision == "fp8":
        return ("8.9", "12.0") if set(here) <= set(RTX_CAPABILITIES) else ("current",)
    return here if here == ("7.5",) else ()


def cannot_run(options: BuilderSettings, host: Host) -> str | None:
    if host.gpu is None:
        return host.no_gpu
    if options.platform:
        return "the engine is built for Windows and cannot run on this host"
    here, targets = host.gpu.compute_capability, options.compute_capabilities
    if targets and not {here, "current"} & set(targets):
        return f"the engine targets compute capability {', '.join(targets)}, and this GPU has {here}"
    return None


def tied_to(options: BuilderSettings, host: Host) -> dict[str, str | int | None]:
    """Return the fields of a recipe that say which hosts can load the engine."""
    gpu = host.gpu
    if gpu is None or host.can.portable_engines:
        return {"gpu": gpu.compute_capability} if gpu and "current" in options.compute_capabilities else {}
    runs_on = {"ampere_plus": "Ampere or later", "same_compute_capability": gpu.compute_capability}
    return {
        "os": options.platform or system.OS_NAME,
        "machine": platform.machine().lower().replace("amd64", "x86_64"),
        "cuda": host.backend.cuda_major,
        "gpu": runs_on.get(options.hardware_compatibility or "", f"{gpu.model} ({gpu.compute_capability})"),
    }
