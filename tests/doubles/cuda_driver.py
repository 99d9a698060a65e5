"""cuda.bindings.driver on host memory. Work is queued on streams and done only when something waits for it,
so a missing wait shows as a wrong result."""

import ctypes
import functools
import itertools
import time
import weakref
from collections import deque
from types import SimpleNamespace

from cuda.bindings import driver as real

OK = real.CUresult.CUDA_SUCCESS
CONTEXT_BYTES = 4096
MEMORY_BYTES = 8 << 30


class KernelFaultError(Exception):
    """Raised by queued work, and reported by the call that waits for it."""


def call(function):
    """Checks the name and the number of arguments against the real bindings."""
    signature = getattr(real, function.__name__).__doc__.strip().splitlines()[0]
    inside = signature[signature.index("(") + 1 : signature.rindex(")")]
    assert function.__code__.co_argcount - 1 == (inside.count(",") + 1 if inside else 0), signature

    @functools.wraps(function)
    def checked(*arguments):
        try:
            result = function(*arguments)
        except KernelFaultError:
            return (real.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,)
        return (OK,) if result is None else (OK, *result) if isinstance(result, tuple) else (OK, result)

    return checked


class Driver:
    CUresult, CUstream_flags = real.CUresult, real.CUstream_flags
    CUstreamCaptureMode, CUdevice_attribute = real.CUstreamCaptureMode, real.CUdevice_attribute

    def __init__(self, gpus, name, capability, card, cuda, multiprocessors):
        self.cuda, self.multiprocessors = cuda, multiprocessors
        self.gpus, self.name, self.capability, self.card = gpus, name, capability, card
        self.device_memory, self.pinned_memory, self.streams, self.events, self.graphs = {}, {}, {}, {}, {}
        self.captures, self.launches, self.pageable_copies, self.device = {}, 0, 0, 0
        self._contexts, self.most_contexts = weakref.WeakSet(), 0
        self._handles = itertools.count(100)
        self.simulated_s = None  # once an engine sets it, events read this clock and not the host's

    def add_context(self, context):
        """TensorRT-RTX keeps the memory of a destroyed execution context for the next."""
        self._contexts.add(context)
        self.most_contexts = max(self.most_contexts, len(self._contexts))

    def live(self):
        return sum(map(len, (self.device_memory, self.pinned_memory, self.streams, self.events, self.graphs)))

    def uuid(self, device):
        return bytes([self.card, device]) * 8

    def _keep(self, table, item):
        table[handle := next(self._handles)] = item
        return handle

    def _allocate(self, table, size):
        assert size > 0
        memory = ctypes.create_string_buffer(size + 256)
        table[pointer := -(-ctypes.addressof(memory) // 256) * 256] = (memory, size)
        return pointer

    def _inside(self, table, pointer, size):
        assert any(start <= pointer and pointer + size <= start + item[1] for start, item in list(table.items()))

    def submit(self, stream, work):
        (self.captures[stream] if stream in self.captures else self.streams[stream]).append(work)

    def _drain(self, stream, until=lambda: False):
        while self.streams.get(stream) and not until():
            self.streams[stream].popleft()()

    @call
    def cuInit(self, flags): ...

    @call
    def cuDriverGetVersion(self):
        return self.cuda

    @call
    def cuDeviceGetCount(self):
        return self.gpus

    @call
    def cuDeviceGet(self, index):
        return index

    @call
    def cuDeviceGetName(self, length, device):
        return self.name.encode().ljust(length, b"\0")

    @call
    def cuDeviceGetUuid(self, device):
        return SimpleNamespace(bytes=self.uuid(device))

    @call
    def cuDeviceTotalMem(self, device):
        return MEMORY_BYTES

    @call
    def cuDeviceGetAttribute(self, attribute, device):
        known = dict(zip(("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR"), self.capability, strict=True))
        known |= {"MULTIPROCESSOR_COUNT": self.multiprocessors, "CLOCK_RATE": 1_700_000, "MEMORY_CLOCK_RATE": 7_500_000}
        known |= {"GLOBAL_MEMORY_BUS_WIDTH": 192, "TCC_DRIVER": 0}
        return known[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]

    @call
    def cuDevicePrimaryCtxRetain(self, device):
        return device

    @call
    def cuCtxSetCurrent(self, context):
        self.device = context

    @call
    def cuMemGetInfo(self):
        taken = sum(size for _, size in self.device_memory.values()) + CONTEXT_BYTES * self.most_contexts
        return MEMORY_BYTES - taken, MEMORY_BYTES

    @call
    def cuMemAlloc(self, size):
        return self._allocate(self.device_memory, size)

    @call
    def cuMemFree(self, pointer):
        del self.device_memory[pointer]

    @call
    def cuMemHostAlloc(self, size, flags):
        return self._allocate(self.pinned_memory, size)

    @call
    def cuMemFreeHost(self, pointer):
        del self.pinned_memory[pointer]

    def _copy(self, target_table, target, source_table, source, size, stream):
        def work():
            self._inside(target_table, target, size)
            self._inside(source_table, source, size)
            ctypes.memmove(target, source, size)

        self.submit(stream, work)

    @call
    def cuMemcpyHtoDAsync(self, device, host, size, stream):
        if any(start <= host < start + item[1] for start, item in list(self.pinned_memory.items())):
            self._copy(self.device_memory, device, self.pinned_memory, host, size, stream)
            return
        self._inside(self.device_memory, device, size)
        self.pageable_copies += 1
        staged = ctypes.string_at(host, size)  # ordinary memory is read before the call returns
        self.submit(stream, lambda: ctypes.memmove(device, staged, size))

    @call
    def cuMemcpyDtoHAsync(self, host, device, size, stream):
        self._copy(self.pinned_memory, host, self.device_memory, device, size, stream)

    @call
    def cuMemcpyDtoH(self, host, device, size):
        self._inside(self.device_memory, device, size)
        ctypes.memmove(host, device, size)  # it does not wait for non-blocking streams

    @call
    def cuMemcpyDtoDAsync(self, target, source, size, stream):
        self._copy(self.device_memory, target, self.device_memory, source, size, stream)

    @call
    def cuMemsetD8Async(self, device, value, size, stream):
        def work():
            self._inside(self.device_memory, device, size)
            ctypes.memset(device, value, size)

        self.submit(stream, work)

    @call
    def cuStreamCreate(self, flags):
        return self._keep(self.streams, deque())

    @call
    def cuStreamSynchronize(self, stream):
        self._drain(stream)

    @call
    def cuStreamDestroy(self, stream):
        assert not self.streams.pop(stream)

    @call
    def cuEventCreate(self, flags):
        return self._keep(self.events, None)

    @call
    def cuEventRecord(self, event, stream):
        mark = self.events[event] = SimpleNamespace(stream=stream, time=None)
        if stream in self.streams:
            self.submit(stream, lambda: setattr(mark, "time", self._now()))

    def _now(self):
        return time.perf_counter() if self.simulated_s is None else self.simulated_s

    def _reach(self, mark):
        self._drain(mark.stream, lambda: mark.time is not None)

    @call
    def cuStreamWaitEvent(self, stream, event, flags):
        self.submit(stream, functools.partial(self._reach, self.events[event]))

    @call
    def cuEventSynchronize(self, event):
        self._reach(self.events[event])

    @call
    def cuEventElapsedTime(self, start, end):
        if self.cuda < 12080 and not hasattr(real, "cuEventElapsedTime_v2"):  # 13 dropped the older of the two
            raise RuntimeError('Function "cuEventElapsedTime_v2" not found')
        return 1000 * (self.events[end].time - self.events[start].time)

    @call
    def cuEventDestroy(self, event):
        del self.events[event]

    @call
    def cuStreamBeginCapture(self, stream, mode):
        self.captures[stream] = []

    @call
    def cuStreamEndCapture(self, stream):
        return self.captures.pop(stream)

    @call
    def cuGraphInstantiate(self, graph, flags):
        return self._keep(self.graphs, graph)

    @call
    def cuGraphDestroy(self, graph): ...

    @call
    def cuGraphLaunch(self, graph, stream):
        self.launches += 1
        for work in self.graphs[graph]:
            self.submit(stream, work)

    @call
    def cuGraphExecDestroy(self, graph):
        del self.graphs[graph]
