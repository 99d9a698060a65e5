"""Implements `doctor`, which shows what this host has, what does not fit together, and the fix for each."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Literal

from pipeline.cli.compose.arguments import ArgumentParser, existing
from pipeline.core import files
from pipeline.core.errors import InputError, PipelineError
from pipeline.core.process import call_once
from pipeline.core.record.gpu import Gpu
from pipeline.core.units import format_size
from pipeline.report import terminal
from pipeline.trt import builder, environment, library
from pipeline.trt.capabilities import CLASSIC, RTX
from pipeline.trt.cuda.devices import Driver, find_driver
from pipeline.trt.environment import Backend, package_version, version_tuple
from pipeline.trt.library import LibrarySpec

if TYPE_CHECKING:
    from pipeline.cli.selftest.report import SelfTestCheck


@dataclass(frozen=True)
class Diagnosis:
    """Holds the state of one part of the host. Its fields are the keys of `doctor --json`."""

    item: str
    status: Literal["ok", "warning", "problem"]
    found: str
    fix: str = ""


def main(words: Sequence[str]) -> int:
    """Runs the `doctor` command, and returns the exit code."""
    parser = ArgumentParser(
        prog="python -m pipeline doctor",
        description="Check the GPU, driver and libraries. Exits 2 if nothing can be built.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    test = parser.add_argument_group("self-test", "Takes about a minute, and exits 2 if a check fails.")
    test.add_argument("--self-test", action="store_true", help="take small models through every stage")
    test.add_argument("-o", "--output", metavar="FILE", help="the results, with nothing private (self-test.json)")
    test.add_argument("--backend", choices=[CLASSIC, RTX], help="by default, the one that a run would use")
    test.add_argument("--bundle", type=existing, metavar="ZIP", help="say whether another host's cache is used here")
    test.add_argument("--save-bundle", metavar="ZIP", help="write this host's, to try on another")
    arguments = parser.parse_args(words)
    if arguments.self_test:
        return _self_test(arguments)
    if arguments.output or arguments.backend or arguments.bundle or arguments.save_bundle:
        parser.error("that option needs --self-test")
    findings = list(examine(find_driver()))
    if arguments.json:
        print(json.dumps([asdict(finding) for finding in findings], indent=1))
    else:
        terminal.show_table(
            [
                [finding.item, finding.status, finding.found + (f"\nfix: {finding.fix}" if finding.fix else "")]
                for finding in findings
            ]
        )
    return 2 if any(finding.status == "problem" for finding in findings) else 0


def _self_test(arguments: argparse.Namespace) -> int:
    from pipeline.cli.selftest import (
        checks,
        report,  # loads onnx and numpy
    )

    def show(check: SelfTestCheck) -> None:
        if not arguments.json:
            terminal.say(f"{check.status:<10}  {check.name}: {check.detail}")

    output = files.user_path(arguments.output or "self-test.json")
    bundle = files.user_path(arguments.save_bundle) if arguments.save_bundle else None
    if output.exists() and not report.is_report(output):
        raise InputError(f"'{output}' exists, and is not the result of a self-test.", "choose another --output.")
    if bundle and bundle.exists():
        raise InputError(f"'{bundle}' exists.", "remove it, or choose another --save-bundle.")
    result = checks.run(arguments.backend or "auto", arguments.bundle, bundle, show)
    files.write_json(output, result)
    if arguments.json:
        print(json.dumps(files.plain(result), indent=1))
    else:
        terminal.say(f"Wrote {terminal.short(output)}. It names no user, host or path, so it can be shared.")
    return 2 if any(check.status == "failed" for check in result.checks) else 0


def examine(driver: Driver) -> Iterator[Diagnosis]:
    """Yields the state of the host, the driver, each GPU, each TensorRT and the other packages."""
    machine = environment.describe_machine()
    yield Diagnosis("host", "ok", f"{machine.os} {machine.os_version} on {machine.machine}, Python {machine.python}")
    if driver.problem:
        fix = "install an NVIDIA driver and GPU. Until then TensorRT-RTX builds engines, and running them is skipped."
        yield Diagnosis("GPU", "warning", f"none: {driver.problem}", fix)
    else:
        yield Diagnosis("driver", "ok", f"{driver.version or 'version unknown'}, supports CUDA {driver.cuda}")
    for gpu in driver.gpus:
        mode = ", WDDM mode" if gpu.wddm else ""
        details = f"compute capability {gpu.compute_capability}, {format_size(gpu.memory_bytes)}{mode}"
        yield Diagnosis(f"GPU {gpu.index}", "ok", f"{gpu.model}, {details}")
    backends = [finding for name in (RTX, CLASSIC) for finding in _backend(name, driver)]
    yield from backends
    if not any(finding.status == "ok" for finding in backends):
        yield Diagnosis(
            "TensorRT",
            "problem",
            "no working TensorRT is installed",
            environment.install_advice(driver, CLASSIC if driver.gpus else RTX),
        )
    yield from _packages(driver)


def _probe(backend: Backend, gpu: Gpu) -> str | None:
    try:
        return call_once("TensorRT", builder.probe, LibrarySpec(backend.name, gpu.index), timeout_s=300)
    except PipelineError as error:
        return error.message


def _backend(name: str, driver: Driver) -> Iterator[Diagnosis]:
    reinstall = f"pip install --force-reinstall {name.replace('_', '-')}"
    try:
        if (backend := environment.installed(name)) is None:
            return
        loaded = call_once("TensorRT", library.version, name)
    except PipelineError as error:
        yield Diagnosis(name, "warning", error.message, reinstall)
        return
    if old := environment.too_old(backend):
        yield Diagnosis(name, "warning", old.message, old.fix)
        return
    yield Diagnosis(name, "ok", backend.version + (f", for CUDA {backend.cuda_major}" if backend.cuda_major else ""))
    parts = {part: package_version(f"{name}_cu{backend.cuda_major}_{part}") for part in ("libs", "bindings")}
    versions = {version_tuple(version)[:3] for version in (backend.version, loaded, *parts.values()) if version}
    if len(versions) > 1:
        listed = ", ".join(f"{part} {version}" for part, version in {"loaded": loaded, **parts}.items() if version)
        yield Diagnosis(name, "warning", f"its parts have different versions: {listed}", reinstall)
    if package_version(f"{name}_cu12") and package_version(f"{name}_cu13"):
        both = "both the CUDA 12 and the CUDA 13 package are installed"
        yield Diagnosis(name, "warning", both, f"uninstall both, then {reinstall}")
    for gpu in driver.gpus:
        if problem := environment.cannot_use(backend, driver, gpu, _probe):
            yield Diagnosis(name, "warning", problem.message, problem.fix)
        else:
            yield Diagnosis(name, "ok", f"can use GPU {gpu.index}")


def _packages(driver: Driver) -> Iterator[Diagnosis]:
    for name in environment.PACKAGES:
        version = package_version(name) or (package_version("onnxruntime-gpu") if name == "onnxruntime" else None)
        if version is None:
            if name != "pycuda":
                yield Diagnosis(name, "problem", "not installed", f"pip install {name}")
        elif name == "cuda-bindings" and driver.cuda and version_tuple(version)[0] > version_tuple(driver.cuda)[0]:
            fix = f"pip install 'cuda-bindings=={version_tuple(driver.cuda)[0]}.*'"
            yield Diagnosis(name, "warning", f"{version} is newer than the driver's CUDA {driver.cuda}", fix)
        else:
            yield Diagnosis(name, "ok", version)
