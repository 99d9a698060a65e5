"""TensorRT with a GPU. The real TensorRT-RTX parses and builds; arithmetic.py stands in for running the plan.

As classic TensorRT it also has timing caches, which behave as awkwardly as the real ones.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.machinery
import itertools
import json
import os
import pickle
import random
import struct
import time
import types

import tensorrt_rtx as real

from tests.doubles import strict
from tests.doubles.cuda_driver import KernelFaultError

_INTERFACES = ("ILogger", "IProgressMonitor", "IOutputAllocator", "IProfiler")
_RTX_ONLY = ("IRuntimeConfig", "IRuntimeCache", "ComputeCapability")
ERROR, WARNING, INFO = (getattr(real.ILogger.Severity, name) for name in ("ERROR", "WARNING", "INFO"))


def cache_bytes(entries, version="10.16.1", uuid=bytes(16)):
    """A cache with the real header's layout."""
    body = bytes(26) + uuid + bytes(26) + _build_id(version) + json.dumps(entries, sort_keys=True).encode()
    return b"ptrt" + struct.pack("<IQ4x", 243, len(body)) + body


def cache_entries(data):
    return json.loads(data[104:])


def _build_id(version):
    return hashlib.sha256(version.encode()).hexdigest()[:16].encode()


def register(state, plan, graph, profiles=(), shape_tensors=()):
    """Tell the double which graph a plan runs."""
    record = pickle.dumps((graph, list(profiles), list(shape_tensors)))
    (temporary := state / f"{os.getpid()}.tmp").write_bytes(record)
    with contextlib.suppress(PermissionError):
        temporary.replace(state / hashlib.sha256(plan).hexdigest())


@functools.cache
def rtx_api():
    return strict.describe(real)


def module(name, driver, state, classic, api_path, faults):
    world = types.SimpleNamespace(driver=driver, state=state, classic=classic, faults=faults, logger=None, graph=None)
    result = types.ModuleType(name)
    result.__spec__ = importlib.machinery.ModuleSpec(name, None)
    result.__version__ = classic or real.__version__
    loaded = []

    def bindings():
        if not loaded:
            if api_path:
                with open(api_path, encoding="utf-8") as file:
                    api = json.load(file)
            else:
                hidden = _RTX_ONLY if classic else ()
                api = {kind: {key: part[key] for key in part if key not in hidden} for kind, part in rtx_api().items()}
            loaded.append(strict.Bindings(api, real))
        return loaded[0]

    def attribute(item):
        if item.startswith("__"):
            raise AttributeError(item)
        found = bindings()
        if item in found.enums:
            return found.enums[item]
        if item in found.api["module"]:
            value, description = getattr(real, item), found.api["module"][item]
            return found.function(item, description, value) if "overloads" in description else found.outward(value)
        members = found.api["classes"].get(item)
        if members is None:
            raise AttributeError(f"the real bindings have no {item}")
        if item in _INTERFACES:
            return getattr(real, item)
        world.api = found.api
        create = found.function(item, members["__init__"], lambda *arguments: globals()[item](world, *arguments))
        return type(
            item,
            (),
            {"__new__": lambda cls, *arguments: create(*arguments)}
            | {key: True for key in members if key != "__init__"},
        )

    result.__getattr__ = attribute
    return result


class _Delegate:
    def __getattr__(self, name):
        return getattr(self.real, name)


class OnnxParser(_Delegate):
    def __init__(self, world, network, logger):
        self.world, self.real = world, real.OnnxParser(network, logger)

    def parse_from_file(self, path):
        import onnx

        self.world.graph = onnx.load(path).SerializeToString()
        return self.real.parse_from_file(path)


class ITimingCache:
    def __init__(self, world, data):
        self.world, self.entries = world, {}
        self.uuid = data[46:62]
        if (
            data[:4] == b"ptrt"
            and data[88:104] == _build_id(world.classic)
            and struct.unpack_from("<Q", data, 8)[0] + 20 == len(data)
        ):
            self.entries = cache_entries(data)
            world.logger.log(INFO, f"Loaded {len(self.entries)} timing cache entries.")

    def combine(self, other, ignore_mismatch):
        if other.uuid != self.world.driver.uuid(self.world.driver.device) and not ignore_mismatch:
            return False
        self.entries = other.entries | self.entries
        return True

    def queryKeys(self):
        return list(self.entries)

    def serialize(self):
        return cache_bytes(self.entries, self.world.classic, self.world.driver.uuid(self.world.driver.device))


class IBuilderConfig(_Delegate):
    def __init__(self, world, config):
        self.__dict__.update(world=world, real=config, cache=None, profiles=[], assigned={})

    def __setattr__(self, name, value):
        self.assigned[name] = getattr(value, "name", value)
        if name != "runtime_platform":
            setattr(self.real, name, value)

    def create_timing_cache(self, data):
        assert self.world.classic, "timing caches do nothing on TensorRT-RTX"
        return ITimingCache(self.world, data)

    def set_timing_cache(self, cache, ignore_mismatch):
        self.__dict__["cache"] = cache
        return True

    def get_timing_cache(self):
        return self.cache

    def add_optimization_profile(self, profile):
        self.profiles.append(profile)
        return self.real.add_optimization_profile(profile)


class Builder(_Delegate):
    def __init__(self, world, logger):
        if world.classic and not world.driver.gpus:
            raise TypeError("pybind11::init(): factory function returned nullptr")
        world.logger, world.graph = logger, None
        self.world, self.real = world, real.Builder(logger)

    def create_network(self, flags):
        assert flags == 1 << self.world.api["enums"]["NetworkDefinitionCreationFlag"]["STRONGLY_TYPED"]
        return self.real.create_network(1)

    def create_builder_config(self):
        return IBuilderConfig(self.world, self.real.create_builder_config())

    def build_serialized_network(self, network, config):
        world = self.world
        if world.graph:
            with open(world.state / "builds.log", "a", encoding="utf-8") as log:
                print(json.dumps({"pid": os.getpid(), **config.assigned}, default=str), file=log)
            time.sleep(world.faults.get("build_seconds", 0))
            if world.faults.get("crash"):
                os._exit(139)
            if world.classic and not self._time_layers(network, config):
                return None
        config.real.clear_flag(real.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS)
        plan = self.real.build_serialized_network(network, config.real)
        if plan is not None:
            inputs = [network.get_input(index) for index in range(network.num_inputs)]
            flexible = [item for item in inputs if item.is_shape_tensor or -1 in item.shape]
            profiles = [
                {
                    x.name: [tuple(s) for s in (p.get_shape_input if x.is_shape_tensor else p.get_shape)(x.name)]
                    for x in flexible
                }
                for p in config.profiles
            ]
            register(world.state, bytes(plan), world.graph, profiles, [x.name for x in inputs if x.is_shape_tensor])
        return plan

    def _time_layers(self, network, config):
        entries = config.cache.entries if config.cache else {}
        architecture = "sm{}{}".format(*self.world.driver.capability)
        sizes = [str(profile.get_shape(network.get_input(0).name)) for profile in config.profiles]
        for layer in map(network.get_layer, range(network.num_layers)):
            key = f"{layer.type.name} {sizes} {layer.get_output(0).dtype.name}"
            if key not in entries and config.real.get_flag(real.BuilderFlag.ERROR_ON_TIMING_CACHE_MISS):
                self.world.logger.log(ERROR, f"Cache miss for {layer.name}")
                return False
            if entries.setdefault(key, architecture) != architecture:
                self.world.logger.log(ERROR, "Internal Error (Assertion findConvShaderByHandle failed.)")
                return False
        return True


class Runtime:
    def __init__(self, world, logger):
        assert world.driver.gpus, "the real runtime can crash with no GPU"
        self.world, world.logger = world, logger

    def deserialize_cuda_engine(self, plan):
        record = self.world.state / hashlib.sha256(plan).hexdigest()
        if not record.exists() or self.world.faults.get("unsupported_gpu"):
            self.world.logger.log(ERROR, "The engine plan file is not compatible with this device.")
            return None
        return ICudaEngine(self.world, *pickle.loads(record.read_bytes()))


class IRuntimeCache:
    kernels = b""

    def deserialize(self, data):
        self.kernels = data if data.endswith(b";") else b""
        return bool(self.kernels)

    def serialize(self):
        return self.kernels


class IRuntimeConfig:
    cache = strategy = None

    def create_runtime_cache(self):
        return IRuntimeCache()

    def set_runtime_cache(self, cache):
        self.cache = cache

    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy


def _spoil(graph, ops):
    """Wrong kernels: these operators negate their result."""
    import onnx

    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type in ops:
            name, node.output[0] = node.output[0], f"{node.output[0]} before the fault"
            graph.node.insert(index + 1, onnx.helper.make_node("Neg", node.output[:1], [name]))


def _unbound_fused_clips(graph):
    """As TensorRT-RTX 1.4 does: a Clip before an Add loses its upper bound, unless it or the sum is an output."""
    outputs = {value.name for value in graph.output}

    def readers(node):
        return [] if node.output[0] in outputs else [other for other in graph.node if node.output[0] in other.input]

    for clip in (node for node in graph.node if node.op_type == "Clip"):
        if any(
            last.op_type.startswith("Conv") for add in readers(clip) if add.op_type == "Add" for last in readers(add)
        ):
            del clip.input[2:]


_RUN_NUMBERS, _DISTURBANCE = itertools.count(), random.Random(0)


def _simulated_ms(graph, costs):
    """Each node's time on a simulated clock, by its operator, with "*" for the others. None without such costs.

    The key "A+B" gives the time of an A in a graph that also has a B.
    """
    if costs is None:
        return None
    ops = {node.op_type for node in graph.node}
    beside = {key.partition("+")[0]: ms for key, ms in costs.items() if key.partition("+")[2] in ops}
    return {node.name: (costs | beside).get(node.op_type, costs["*"]) for node in graph.node}


class ICudaEngine:
    device_memory_size = device_memory_size_v2 = 1024
    has_kernels = True

    def __init__(self, world, graph, profiles, shape_tensors):
        self.world, self.profiles, self.shape_tensors = world, profiles, shape_tensors
        if graph is None:  # the probe
            return
        import onnx

        from tests.doubles import arithmetic

        model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph), data_prop=True)
        self.nodes = [node.name for node in model.graph.node]
        self.simulated_ms = _simulated_ms(model.graph, world.faults.get("simulated_ms"))
        if self.simulated_ms is not None and world.driver.simulated_s is None:
            world.driver.simulated_s = 0.0
        weights = {tensor.name for tensor in model.graph.initializer}
        values = [value for value in model.graph.input if value.name not in weights]
        outputs = {value.name: value.type.tensor_type for value in model.graph.output}
        # The real parser renames an input that is also an output.
        self.inputs = {"__" * (value.name in outputs) + value.name: value.name for value in values}
        self.tensors = dict(zip(self.inputs, (value.type.tensor_type for value in values), strict=True)) | outputs
        self.aliases = {node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "TensorScatter"}
        self.dtypes = {
            name: onnx.helper.tensor_dtype_to_np_dtype(item.elem_type) for name, item in self.tensors.items()
        }
        self.num_io_tensors, self.num_optimization_profiles = len(self.tensors), len(profiles) or 1
        self.data_dependent = any(node.op_type in ("NonZero", "NonMaxSuppression") for node in model.graph.node)
        lacking = world.faults.get("no_kernel_for")  # operators that the GPU cannot run together
        self.has_kernels = not lacking or not {node.op_type for node in model.graph.node}.issuperset(lacking)
        if world.faults.get("fuses_clips_wrongly"):
            _unbound_fused_clips(model.graph)
        if {node.op_type for node in model.graph.node}.issuperset(world.faults.get("wrong_only_beside", ())):
            _spoil(model.graph, world.faults.get("wrong_ops", ()))
        self.run = arithmetic.program(model)

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return real.TensorIOMode.INPUT if name in self.inputs else real.TensorIOMode.OUTPUT

    def get_aliased_input_tensor(self, name):
        return self.aliases.get(name)

    def get_tensor_format(self, name):
        return real.TensorFormat.LINEAR

    def get_tensor_dtype(self, name):
        kind = self.dtypes[name].name.upper()
        return getattr(real.DataType, {"FLOAT32": "FLOAT", "FLOAT16": "HALF", "BFLOAT16": "BF16"}.get(kind, kind))

    def get_tensor_location(self, name):
        return real.TensorLocation.HOST if name in self.shape_tensors else real.TensorLocation.DEVICE

    def is_shape_inference_io(self, name):
        return name in self.shape_tensors

    def get_tensor_shape(self, name):
        return tuple(size.dim_value if size.HasField("dim_value") else -1 for size in self.tensors[name].shape.dim)

    def get_tensor_profile_shape(self, name, index):
        return self.profiles[index][name]

    def get_tensor_profile_values(self, index, name):
        return self.profiles[index][name]

    def create_runtime_config(self):
        return IRuntimeConfig()

    def create_execution_context(self, config=None):
        if not self.has_kernels:
            return None
        if isinstance(config, IRuntimeConfig) and config.cache and not config.cache.kernels:
            config.cache.kernels = b"kernels;"
            with (self.world.state / "compiles.log").open("a", encoding="utf-8") as log:
                log.write("cold\n")
        return IExecutionContext(self, getattr(config, "strategy", config))

    def create_engine_inspector(self):
        return EngineInspector(self)


class EngineInspector:
    def __init__(self, engine):
        self.engine = engine

    def get_engine_information(self, kind):
        layers = [{"Name": name, "Metadata": f"[ONNX Layer: {name}]"} for name in self.engine.nodes]
        return json.dumps({"Layers": layers})


class _NoDims:
    """The real Dims of rank -1."""

    def __len__(self):
        return -1

    def __getitem__(self, index):
        raise IndexError(index)


class IExecutionContext:
    profiler = device_memory = inferred = inferred_for = None

    def __init__(self, engine, strategy):
        self.engine, self.profile, self.changes, self.strategy = engine, 0, 0, strategy
        self.shapes, self.addresses, self.allocators = {}, {}, {}
        engine.world.driver.add_context(self)

    def set_optimization_profile_async(self, index, stream):
        self.profile, self.shapes = index, {}  # as in the real one, shapes set earlier are lost
        return True

    def set_input_shape(self, name, shape):
        low, _, high = self.engine.profiles[self.profile][name]
        self.shapes[name], self.changes = tuple(shape), self.changes + 1
        return all(a <= size <= b for a, size, b in zip(low, shape, high, strict=True))

    def set_tensor_address(self, name, pointer):
        self.addresses[name] = pointer
        return pointer != 0

    def set_device_memory(self, pointer, size):
        self.device_memory = pointer

    def update_device_memory_size_for_shapes(self):
        return self.engine.device_memory_size

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator

    def _array(self, name, pointer, shape):
        import numpy as np

        dtype = self.engine.dtypes[name]
        if pointer is None:  # shapes can be asked for before there are addresses
            return np.zeros(shape, dtype)
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(pointer)
        return np.frombuffer(memory, np.uint8).view(dtype).reshape(shape)

    def _run(self, addresses):
        shapes = {name: self.get_tensor_shape(name) for name in self.engine.inputs}
        arrays = {name: self._array(name, addresses.get(name), shape) for name, shape in shapes.items()}
        return self.engine.run({self.engine.inputs[name]: array for name, array in arrays.items()})

    def infer_shapes(self):
        assert self._output_shapes() is not None, "this crashes the bindings of TensorRT 10.0 to 10.12"
        return []

    def _output_shapes(self):
        """None where the inputs' shapes do not fit together."""
        values = [
            self._array(name, self.addresses[name], self.get_tensor_shape(name)).tolist()
            for name in self.engine.shape_tensors
        ]
        if self.inferred_for != (self.changes, values):
            self.inferred_for = (self.changes, values)
            try:
                self.inferred = {name: array.shape for name, array in self._run(self.addresses).items()}
            except Exception as error:
                self.engine.world.logger.log(ERROR, f"Shape calculation failed: {error}")
                self.inferred = None
        return self.inferred

    def get_tensor_shape(self, name):
        declared = self.engine.get_tensor_shape(name)
        if name in self.engine.inputs or self.engine.data_dependent:
            return self.shapes.get(name, declared)
        return _NoDims() if self._output_shapes() is None else self.inferred[name]

    def execute_async_v3(self, stream):
        assert self.device_memory or self.strategy != real.ExecutionContextAllocationStrategy.USER_MANAGED
        assert all(self.addresses[output] == self.addresses[name] for output, name in self.engine.aliases.items())
        addresses, changes, faults = dict(self.addresses), self.changes, self.engine.world.faults
        gain = -1 if self.profile == faults.get("wrong_profile") else faults.get("gain", 1)
        spans = self.engine.profiles[self.profile].values() if self.engine.profiles else ()
        for_range = faults.get("simulated_ms_for_a_range", 0) * any(low != high for low, _, high in spans)

        def work():
            assert changes == self.changes, "a CUDA graph was replayed after its context's shapes changed"
            if faults.get("kernel_crashes"):
                raise KernelFaultError
            time.sleep(faults.get("seconds_per_node", 0) * len(self.engine.nodes))
            if self.engine.simulated_ms is not None:
                run_ms = sum(self.engine.simulated_ms.values()) + for_range
                if next(_RUN_NUMBERS) < faults.get("disturbed_runs", 0):  # by another program, in each process
                    run_ms *= 1 + 3 * _DISTURBANCE.random()
                self.engine.world.driver.simulated_s += run_ms / 1000
            for name, array in self._run(addresses).items():
                pointer = addresses.get(name)
                if allocator := self.allocators.get(name):
                    pointer = allocator.reallocate_output(name, 0, array.nbytes, 256)
                    assert pointer
                    allocator.notify_shape(name, array.shape)
                self._array(name, pointer, array.shape)[...] = array if gain == 1 else array * gain
            for node in self.engine.nodes if self.profiler else ():
                self.profiler.report_layer_time(node, (self.engine.simulated_ms or {}).get(node, 0.01))

        self.engine.world.driver.submit(stream, work)
        return True
