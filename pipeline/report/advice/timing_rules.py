"""These advice rules are about the times of the whole engine."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from pipeline.core.record.advice import Finding
from pipeline.core.signature.shapes import describe
from pipeline.core.units import format_ms
from pipeline.report.advice.evidence import Evidence

_FLAT = 1.15  # a larger batch that gains less than this for each sample is not worth its latency
_UNSTEADY = 0.025
_NOTICEABLE_MS = 0.01


def gpu_full(evidence: Evidence) -> Finding | None:
    """Reports that a larger batch would not raise throughput."""
    curve = evidence.batch_curve
    if len(curve) > 1:
        best = max(point.samples_per_s for point in curve)
        knee = next(point for point in curve if point.samples_per_s * _FLAT >= best)
        if knee is curve[-1]:
            return None
        title = f"The GPU is full at batch {knee.batch}, so a larger batch will not help"
        numbers = ", ".join(f"batch {point.batch}: {point.samples_per_s:,.0f}" for point in curve) + " samples/s."
    else:
        busy = evidence.share(
            layer for layer in evidence.layers if layer.ms > 0.1 and not 0 < layer.blocks < evidence.gpu.multiprocessors
        )
        if busy < 0.85:
            return None
        title = "The GPU is already full, so a larger batch will not help"
        numbers = (
            f"{busy:.0%} of the time is in layers of over 0.1 ms each, which is work enough for every multiprocessor."
        )
    ways = (
        "a lower precision or a smaller input" if evidence.tuned else "a lower precision, a smaller input, or tune=true"
    )
    return Finding(title, numbers, f"Make each sample cheaper instead: {ways}.")


def batching_helps(evidence: Evidence) -> Finding | None:
    """Reports a larger batch that was measured to give more throughput."""
    current = next((point for point in evidence.batch_curve if point.batch == evidence.batch), None)
    larger = [point for point in evidence.batch_curve if current and point.batch > current.batch]
    best = max(larger, key=lambda point: point.samples_per_s, default=None)
    if not current or not best or (gain := best.samples_per_s / current.samples_per_s) < _FLAT:
        return None
    return Finding(
        f"Batch {current.batch} leaves the GPU partly idle",
        f"Batch {best.batch} gives {gain:.2f} times the samples a second, at {format_ms(best.compute_ms)} "
        f"a query instead of {format_ms(current.compute_ms)}.",
        f"If throughput matters more than latency, use batch={best.batch}.",
        current.compute_ms * (1 - 1 / gain),
    )


def slow_range(evidence: Evidence) -> Finding | None:
    """Reports a batch size that is slow because its optimization profile covers a range of shapes."""
    ranged = evidence.ranged_profiles
    pairs = [
        (small.samples_per_s / large.samples_per_s, small, large)
        for small, large in itertools.combinations(evidence.batch_curve, 2)
        if large.profile in ranged and small.profile not in ranged
    ]
    if not pairs:
        return None
    loss, small, large = max(pairs, key=lambda pair: pair[0])
    if loss < _FLAT:
        return None
    return Finding(
        f"Batch {large.batch} is slower for each sample than batch {small.batch}",
        f"{large.samples_per_s:,.0f} samples/s on a profile with a range of shapes, against "
        f"{small.samples_per_s:,.0f} on a fixed one. A range rules out kernels that need one shape.",
        f"If you run batch {large.batch} often, add a fixed profile for it to model.profiles.",
        large.compute_ms * (1 - 1 / loss) if large.batch == evidence.batch else None,
    )


def launch_bound(evidence: Evidence) -> Finding | None:
    """Reports an engine whose time goes into launching kernels rather than running them."""
    compute, enqueue = evidence.times_ms.get("compute"), evidence.times_ms.get("enqueue")
    if compute and enqueue and enqueue > 0.8 * compute and not evidence.cuda_graph:
        return Finding(
            "The GPU waits for the CPU to launch its kernels",
            f"Enqueueing takes {format_ms(enqueue)}, against {format_ms(compute)} of compute.",
            "Replay a CUDA graph: benchmark.cuda_graph=true with benchmark.cuda=cuda-bindings (trtexec: "
            "--useCudaGraph).",
            min(enqueue, compute) / 2,
        )
    tiny = [layer for layer in evidence.layers if layer.bound == "launch"]
    if len(tiny) < 5 or (share := evidence.share(tiny)) < 0.5:
        return None
    return Finding(
        "Most layers are too small to fill the GPU",
        f"{len(tiny)} of {len(evidence.layers)} layers, with {share:.0%} of the time, cost little more than their "
        "launch.",
        "Give each launch more work with a larger batch, or overlap queries with benchmark.streams=4.",
        share * evidence.compute_ms / 2,
    )


def _smaller_inputs(evidence: Evidence) -> list[str]:
    images = (
        tensor
        for tensor in evidence.inputs
        if tensor.dtype != "uint8" and len(tensor.shape) == 4 and 3 in (tensor.shape[1], tensor.shape[3])
    )
    return ["model.preprocess.frame=HxW to take images as uint8 frames"] if any(images) or not evidence.inputs else []


def _smaller_outputs(evidence: Evidence) -> list[str]:
    def holds_anchors(shape: Sequence[int | str]) -> bool:
        few, many = sorted(size if isinstance(size, int) else 0 for size in shape[1:]) if len(shape) == 3 else (0, 0)
        return few >= 5 and many >= max(1000, 10 * few)

    if evidence.framed and not any(holds_anchors(tensor.shape) for tensor in evidence.outputs):
        return []
    takes_images = any(len(tensor.shape) == 4 for tensor in evidence.inputs)
    if takes_images and any(holds_anchors(tensor.shape) for tensor in evidence.outputs):
        return ["model.postprocess.nms=true to return only the boxes of a YOLO head"]
    return ["model.outputs=[NAME] to drop unused outputs"] if len(evidence.outputs) != 1 else []


def copies(evidence: Evidence) -> Finding | None:
    """Reports copies between host and GPU that take longer than the computation."""
    compute, copy_in, copy_out = (evidence.times_ms.get(name, 0) for name in ("compute", "copy_in", "copy_out"))
    if not compute or copy_in + copy_out <= max(compute, 2 * _NOTICEABLE_MS):
        return None
    ways = _smaller_inputs(evidence) if copy_in > copy_out else _smaller_outputs(evidence)
    tensors = evidence.inputs if copy_in > copy_out else evidence.outputs
    if not evidence.framed and (not tensors or any(tensor.dtype == "float32" for tensor in tensors)):
        ways.append("casting.io=fp16")
    return Finding(
        "Copies take longer than the computation",
        f"Copy in {format_ms(copy_in)}, compute {format_ms(compute)}, copy out {format_ms(copy_out)}.",
        (f"Copy fewer bytes ({', or '.join(ways)}), or overlap" if ways else "Overlap")
        + " the copies with Engine.stream().",
        (copy_in + copy_out) / 2,
    )


def far_from_opt(evidence: Evidence) -> Finding | None:
    """Reports timed shapes that are far from the opt shapes of their profile."""
    common = [name for name in evidence.shapes if name in evidence.opt_shapes]
    ratios = [math.prod(evidence.shapes[name]) / (math.prod(evidence.opt_shapes[name]) or 1) for name in common]
    if all(0.25 < ratio < 4 for ratio in ratios):
        return None
    shapes = describe({name: evidence.shapes[name] for name in common})
    return Finding(
        "The timed shape is far from the profile's opt",
        f"It ran at {shapes}, but kernels were chosen for "
        f"{describe({name: evidence.opt_shapes[name] for name in common})}.",
        f"Add a profile to model.profiles whose opt is {shapes}.",
        0.1 * evidence.compute_ms or None,
    )


def throttled(evidence: Evidence) -> Finding | None:
    """Reports a GPU whose clock was throttled during the benchmark."""
    reasons, clock, top = evidence.clocks.throttled_by, evidence.clocks.sm_mhz, evidence.clocks.max_sm_mhz
    if not (reasons and clock and top) or clock > 0.95 * top:
        return None
    return Finding(
        f"The GPU is held back by its {' and '.join(reasons)}",
        f"It ran at {clock} of {top} MHz.",
        "Check cooling and the power limit. To compare runs, fix the clock with `nvidia-smi -lgc`.",
        evidence.compute_ms * (1 - clock / top) / 2 or None,
    )


def noisy(evidence: Evidence) -> Finding | None:
    """Reports compute times that vary too much to compare."""
    variation, compute = evidence.variation or 0, evidence.times_ms.get("compute")
    if variation <= _UNSTEADY or (compute and variation * compute < _NOTICEABLE_MS / 5):
        return None
    return Finding(
        "The timings are unsteady",
        f"Compute time varies by {variation:.1%}; a quiet GPU stays under {_UNSTEADY:.1%}.",
        "Stop other work on the GPU, fix its clock with `nvidia-smi -lgc`, and compare medians.",
    )


def wddm(evidence: Evidence) -> Finding | None:
    """Reports Windows' display driver as a likely cause of unsteady or launch-bound timings."""
    on_wddm = (
        evidence.os == "windows" and "GeForce" in evidence.gpu.name if evidence.gpu.wddm is None else evidence.gpu.wddm
    )
    if not on_wddm or not (noisy(evidence) or launch_bound(evidence)):
        return None
    return Finding(
        "Windows' display driver (WDDM) delays and batches kernel launches",
        "This GPU runs under WDDM, and its timings are unsteady or bound by launches.",
        "Use CUDA graphs and hardware-accelerated GPU scheduling, or TCC mode where the card has it (`nvidia-smi "
        "-dm 1`).",
    )
