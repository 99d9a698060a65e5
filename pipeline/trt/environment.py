"""Decides which TensorRT to use on this host, and whether it has a GPU that it can use.

TensorRT itself is not loaded.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from pipeline.cache.cache_folder import CacheOrigin
from pipeline.core import system
from pipeline.core.errors import InputError
from pipeline.core.process import call_once
from pipeline.core.record.gpu import Gpu
from pipeline.core.record.run import Environment
from pipeline.trt import capabilities, library
from pipeline.trt.capabilities import CLASSIC, RTX, Capabilities
from pipeline.trt.cuda.devices import Driver, find_driver

PACKAGES = ("onnx", "onnxruntime", "onnx-ir", "numpy", "hydra-core", "cuda-bindings", "pycuda")


@dataclass(frozen=True)
class Backend:
    """Describes an installed TensorRT or TensorRT-RTX."""

    name: str
    version: str
    cuda_major: int | None

    @property
    def install(self) -> str:
        """Returns the package's name for pip."""
        return self.name.replace("_", "-")


# Why a back end cannot run engines on a GPU; None if it can.
Probe = Callable[[Backend, Gpu], str | None]


@dataclass(frozen=True)
class Host:
    """Holds this host's back end, driver and usable GPU."""

    backend: Backend
    driver: Driver
    gpu: Gpu | None  # None unless the back end can use it
    no_gpu: str | None

    @property
    def origin(self) -> CacheOrigin:
        """Returns the description of this host that is stored with its caches."""
        assert self.gpu
        gpu = self.gpu
        return CacheOrigin(
            tensorrt=self.backend.version,
            cuda=self.driver.cuda,
            gpu=gpu.model,
            compute_capability=gpu.compute_capability,
            gpu_uuid=gpu.uuid,
            os=system.OS_NAME,
            host=platform.node(),
        )

    @property
    def can(self) -> Capabilities:
        """Returns what the back end can do."""
        return capabilities.of(self.backend.name)

    def describe(self) -> Environment:
        """Returns the host as a run's record describes it."""
        backend = self.backend
        return replace(
            describe_machine(), gpu=self.gpu, backend=backend.name, tensorrt=backend.version, no_gpu=self.no_gpu
        )


def describe_machine() -> Environment:
    """Describes the machine and its packages, without choosing a back end."""
    driver = find_driver()

    packages = {name: version for name in PACKAGES if (version := package_version(name))}
    return Environment(
        os=system.OS_NAME,
        os_version=platform.release(),
        machine=platform.machine(),
        host=platform.node(),
        python=platform.python_version(),
        driver=driver.version,
        cuda=driver.cuda,
        packages=packages,
    )


def package_version(name: str) -> str | None:
    """Returns a package's version, or None if it is not installed."""
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def version_tuple(version: str) -> tuple[int, ...]:
    """Returns the numeric parts of a version."""
    return tuple(int(part) for part in version.split(".") if part.isdigit())


def installed(name: str) -> Backend | None:
    """Returns the back end of this name, or None if it is not installed."""
    if importlib.util.find_spec(name) is None:
        return None
    for package, cuda_major in ((f"{name}_cu13", 13), (f"{name}_cu12", 12), (name, None)):
        if version := package_version(package):
            return Backend(name, version.partition(".post")[0], cuda_major)
    return Backend(name, call_once("TensorRT", library.version, name), None)  # pip did not install it, so ask it


def too_old(backend: Backend) -> InputError | None:
    """Returns an error if the back end is older than the pipeline supports."""
    oldest = capabilities.of(backend.name).oldest
    if version_tuple(backend.version) >= oldest:
        return None
    return InputError(
        f"{backend.name} {backend.version} is too old: the pipeline needs {oldest[0]}.{oldest[1]} or later.",
        f"pip install --upgrade {backend.install}",
    )


def install_advice(driver: Driver, name: str = CLASSIC) -> str:
    """Says how to get a back end that fits this host. pip's plain `tensorrt` and `tensorrt-rtx` are for CUDA 13."""
    package = name.replace("_", "-")
    if any(gpu.is_jetson for gpu in driver.gpus):
        return "use JetPack's TensorRT, from a venv that is made with --system-site-packages"
    if driver.cuda and version_tuple(driver.cuda) < (13,):
        return f"pip install {package}-cu12 'cuda-bindings<13'"
    return f"pip install {package}"


def cannot_use(backend: Backend, driver: Driver, gpu: Gpu, probe: Probe | None) -> InputError | None:
    """Returns why this GPU counts as no GPU, with what to install."""
    if backend.cuda_major and driver.cuda and version_tuple(driver.cuda)[0] < backend.cuda_major:
        parts = " ".join(f"{backend.install}-cu{backend.cuda_major}{part}" for part in ("", "-libs", "-bindings"))
        swap = f"; or pip uninstall {backend.install} {parts}, then {install_advice(driver, backend.name)}"
        return InputError(
            f"{backend.name} is built for CUDA {backend.cuda_major}, but the driver supports only {driver.cuda}",
            "update the driver" + (swap if version_tuple(driver.cuda) >= (12,) else ""),
        )
    listed = capabilities.of(backend.name).listed_gpus
    if probe is None or gpu.compute_capability in listed or (problem := probe(backend, gpu)) is None:
        return None
    if version_tuple(gpu.compute_capability) < (7, 5):
        advice = "GPUs older than Turing need an old TensorRT (10.4 at most for Volta; none from 10 on runs on Pascal)"
    elif listed:
        advice = f"data-centre GPUs and Jetson need classic TensorRT: {install_advice(driver)}"
    else:
        advice = "install a TensorRT that supports this GPU and driver"
    return InputError(f"{backend.name} {backend.version} cannot use the {gpu.name} ({problem[:200]})", advice)


def find_host(backend_name: str, device: int | None, probe: Probe | None) -> Host:
    """Chooses the back end and the GPU.

    `auto` prefers classic TensorRT where it has a GPU, and otherwise TensorRT-RTX, which builds without one.
    """
    driver = find_driver()
    if driver.gpus and (device or 0) >= len(driver.gpus):
        listed = ", ".join(f"{gpu.index} ({gpu.name})" for gpu in driver.gpus)
        raise InputError(f"there is no GPU {device}.", f"set builder.device to one of: {listed}.")
    gpu = driver.gpus[device or 0] if driver.gpus else None
    names = [backend_name] if backend_name != "auto" else [CLASSIC, RTX] if gpu else [RTX, CLASSIC]
    hosts, old = [], None
    for backend in filter(None, map(installed, names)):
        if error := too_old(backend):
            old = error
            continue
        if gpu is None:
            return Host(backend, driver, None, f"no GPU: {driver.problem}")
        if (problem := cannot_use(backend, driver, gpu, probe)) is None:
            return Host(backend, driver, gpu, None)
        hosts.append(Host(backend, driver, None, f"{problem.message}; {problem.fix}"))
    if hosts:
        return hosts[-1]
    packages = " or ".join(dict.fromkeys(install_advice(driver, name) for name in names))
    raise old or InputError(f"{' or '.join(names)} is not installed.", packages)
