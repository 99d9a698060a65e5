"""Times an architecture under `torch.compile`, in fp16 and in a CUDA graph, as the peer of its engine."""

from __future__ import annotations

import contextlib
import functools
import importlib
import statistics
import types
from collections.abc import Callable
from typing import Any
from unittest import mock

from benchmarks import architectures
from pipeline.core.record.gpu import Gpu
from pipeline.job_context import gpu_lock
from pipeline.trt import environment

_ROUNDS = 7
_REPLAYS = 10


def compiled_ms(name: str, small: bool) -> float:
    """Compiles an architecture, and returns the median milliseconds of its CUDA graph with the GPU to itself.

    Its inputs and outputs are fp16 and stay on the GPU, so it is spared the casts that the engine makes.
    """
    import torch

    gpu = environment.find_host("auto", None, None).gpu
    assert gpu
    torch.backends.cudnn.benchmark = True
    torch.compiler.reset()
    network = architectures.torch_network(name, small=small)
    module = network.module.cuda().half()
    inputs = [(value.half() if value.is_floating_point() else value).cuda() for value in network.inputs.values()]
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.device("cuda"))  # a tensor that a model makes on the CPU cannot be captured
        stack.enter_context(_raft_constants_on("cuda"))
        with gpu_lock(gpu):  # cuDNN times its kernels on the first call
            try:
                module(*inputs)
            except RuntimeError:  # it mixes in fp32 tensors of its own, as RAFT does with coordinates
                stack.enter_context(torch.autocast("cuda"))
                module(*inputs)
            torch.cuda.synchronize()
        stack.enter_context(_autotuning_in_turns(gpu))
        compiled = torch.compile(module)
        graph = _captured(lambda: compiled(*inputs))
    with gpu_lock(gpu):
        return statistics.median(_replay_ms(graph) for _ in range(_ROUNDS))


def _raft_constants_on(device: str) -> contextlib.AbstractContextManager[object]:
    """Has torchvision's RAFT make its constants on a device. It copies them from the CPU, which no capture allows."""
    import torch

    raft = importlib.import_module("torchvision.models.optical_flow.raft")
    makers = {
        "linspace": functools.partial(torch.linspace, device=device),
        "tensor": functools.partial(torch.full, (), device=device),
    }
    return mock.patch.multiple(
        raft,
        torch=types.SimpleNamespace(**vars(torch) | makers),
        make_coords_grid=functools.partial(raft.make_coords_grid, device=device),
    )


def _autotuning_in_turns(gpu: Gpu) -> contextlib.AbstractContextManager[object]:
    """Has Inductor hold the GPU while it times a kernel's variants, since other models are being timed there too."""
    autotuner = importlib.import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
    autotune = autotuner.autotune_to_one_config

    def in_turn(*arguments: Any, **keywords: Any) -> Any:
        with gpu_lock(gpu):
            return autotune(*arguments, **keywords)

    return mock.patch.object(autotuner, "autotune_to_one_config", in_turn)


def _captured(call: Callable[[], object]) -> Any:
    import torch

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def _replay_ms(graph: Any) -> float:
    import torch

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # so that the GPU does not wait for the first timed launch
    start.record()
    for _ in range(_REPLAYS):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / _REPLAYS
