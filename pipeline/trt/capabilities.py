"""Says what each back end and GPU can do. Other code asks here, and never which back end it has.

These are known without loading TensorRT. What differs between releases of one back end is found in `library`.
"""

from __future__ import annotations

from dataclasses import dataclass

CLASSIC, RTX = "tensorrt", "tensorrt_rtx"
RTX_DEFAULT_CAPABILITIES = ("8.0", "8.6", "8.9", "12.0", "12.1")
RTX_CAPABILITIES = ("7.5", *RTX_DEFAULT_CAPABILITIES)  # Turing only on request
LEAST_CAPABILITY = {"bf16": ("8.0", "Ampere"), "fp8": ("8.9", "Ada")}


@dataclass(frozen=True)
class Capabilities:
    title: str
    oldest: tuple[int, int]
    listed_gpus: tuple[str, ...] = ()  # compute capabilities known to work, so never probed
    builds_without_gpu: bool = False
    quantized_weights_without_gpu_from: tuple[
        int, ...
    ] = ()  # earlier releases need a GPU to build weight-only products
    portable_engines: bool = False  # for listed compute capabilities on any OS, not for the GPU and OS at hand
    compiles_at_run_time: bool = False  # so it has a runtime cache
    uses_timing_cache: bool = False
    data_dependent_shapes: bool = False
    loads_in_triton: bool = False
    ignores_tf32_off: bool = False  # seen in convolutions
    repeats_noise: bool = False  # an engine seeds its generator with the same constant in every call


_BY_NAME = {
    CLASSIC: Capabilities(
        "classic TensorRT", (10, 0), uses_timing_cache=True, data_dependent_shapes=True, loads_in_triton=True
    ),
    RTX: Capabilities(
        "TensorRT-RTX",
        (1, 4),
        RTX_CAPABILITIES,
        builds_without_gpu=True,
        quantized_weights_without_gpu_from=(1, 5),  # 1.4 needs one and 1.7 does not; those between are left to try
        portable_engines=True,
        compiles_at_run_time=True,
        ignores_tf32_off=True,
        repeats_noise=True,
    ),
}


def of(backend: str) -> Capabilities:
    return _BY_NAME[backend]


def has_precision(compute_capability: str, precision: str) -> bool:
    return float(compute_capability) >= float(LEAST_CAPABILITY.get(precision, ("0",))[0])
