"""Reads from the name of a kernel or tactic what it does, and which GPU it was written for."""

from __future__ import annotations

import re

# `xmma` alone proves nothing: its ffma, simt and pooling variants use no tensor cores.
_TENSOR_CORES = re.compile(r"tensor\d+x\d+x\d+|h1688|h16816|h884|i8816|hmma|imma|_tf32|warpgroupsize|tensorop|gemm_mha")
# cuDNN's generated products, which TensorRT-RTX runs. In strict fp32 their names are the same.
_GENERATED_PRODUCT = re.compile(r"fort_native_sm\d+_(?:conv|matMul)|convBwdData\w*cutlass_sm")
_PLAIN_CORES = re.compile(r"ffma|simt|pool|resample|^__myl_|scudnn|sgemm", re.IGNORECASE)
_ARCHITECTURE = re.compile(r"(?<![a-z])sm_?(\d{2,3})|(maxwell|volta|turing|ampere)_")
_NAMED = {"maxwell": 50, "volta": 70, "turing": 75, "ampere": 80}
# Myelin names a kernel after the operations in it, four letters each.
_LAYOUT = re.compile(r"__myl_(?:Move|Tran|Resh|Cast)+_")


def uses_tensor_cores(name: str, *, strict_fp32: bool) -> bool | None:
    """Tells whether a kernel runs on tensor cores. Returns None if its name does not show that."""
    if _TENSOR_CORES.search(name):
        return True
    if _GENERATED_PRODUCT.search(name):
        return None if strict_fp32 else True
    return False if _PLAIN_CORES.search(name) else None


def architecture(name: str) -> str | None:
    """Returns the compute capability that the kernel was written for, if its name shows it."""
    if not (match := _ARCHITECTURE.search(name)):
        return None
    return "{}.{}".format(*divmod(int(match[1]) if match[1] else _NAMED[match[2]], 10))


def is_depthwise(name: str) -> bool:
    """Tells whether a kernel is a depthwise or grouped convolution."""
    return bool(re.search("ffma_grouped|depthwise", name, re.IGNORECASE))


def only_moves_data(name: str) -> bool:
    """Tells whether a kernel only casts, reshapes or transposes."""
    return bool(_LAYOUT.search(name))


def shortened(name: str) -> str:
    """Removes the parts of a kernel's name that are the same in most names, or different in all."""
    return re.sub(r"^cudnn_generated_|fort_(?:native_)?|_pointwise|_knob_\d+|_0x[0-9a-f]+|^_+|(?:_\d+){3}$", "", name)
