"""The public runtime. Most tests run on the double, and again on a real GPU with each CUDA layer."""

import ctypes
import gc
import importlib.util
import itertools
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pipeline
from pipeline.config.builder import BuilderSettings
from pipeline.core.signature.shapes import ShapeRange
from pipeline.runtime import remote, staging
from pipeline.trt import builder
from pipeline.trt.capabilities import RTX
from pipeline.trt.library import LibrarySpec
from tests import cases, support
from tests.doubles import tensorrt

AFFINE = "g (float[n, m] x, int32[n, m] k) => (float[n, m] y) { f = Cast<to=1>(k) d = Add(x, x) y = Add(d, f) }"
SPANS = ("{min:1x1,opt:2x8,max:4x64}", "{min:3x1,opt:16x8,max:32x64}")
PROFILES = "model.profiles=[" + ",".join(f"{{x:{span},k:{span}}}" for span in SPANS) + "]"
gpu = pytest.mark.gpu


@pytest.fixture(params=["double", pytest.param("cuda-bindings", marks=gpu), pytest.param("pycuda", marks=gpu)])
def layer(request):
    if request.param == "double":
        request.getfixturevalue("driver_double")
        return "cuda-bindings"
    if request.param == "pycuda" and not importlib.util.find_spec("pycuda"):
        pytest.skip("pycuda is not installed")
    return request.param


@pytest.fixture
def opener(layer, tmp_path, tmp_path_factory, request):
    """Opens y = 2x + k. Real GPUs share one store, and so their compiled kernels."""
    store = tmp_path_factory.getbasetemp() / "store" if request.node.get_closest_marker("gpu") else tmp_path / "engines"
    run = pipeline.run(
        f"model.onnx={support.save(tmp_path / 'm.onnx', AFFINE)}", PROFILES, "stages=[build]", f"engines_dir={store}"
    )
    return lambda **options: pipeline.open_engine(run.folder, cuda=layer, **options)


def inputs(rows, columns=8, start=0):
    x = np.arange(start, start + rows * columns, dtype=np.float32).reshape(rows, columns)
    return {"x": x, "k": np.ones((rows, columns), np.int32)}


def right(feeds, outputs):
    return np.array_equal(outputs["y"], 2 * np.asarray(feeds["x"]) + feeds["k"])


class DeviceArray:
    def __init__(self, engine, array, offset=0):
        self.cuda, self.host = engine.session.cuda, engine.pool.empty(array.shape, array.dtype)
        self.host[...] = array
        self.base, self.stream = self.cuda.malloc(array.nbytes + offset), self.cuda.create_stream()
        self.pointer = self.base + offset
        self.cuda.copy_in(self.pointer, self.host.ctypes.data, array.nbytes, self.stream)  # still queued when used
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.pointer, False),
            "stream": self.stream,
            "version": 3,
        }

    def read(self):
        self.cuda.copy_out(self.host.ctypes.data, self.pointer, self.host.nbytes, self.stream)
        self.cuda.sync_stream(self.stream)
        return self.host.copy()


@pytest.mark.windows
def test_results_stay_right_and_untouched_over_changing_shapes_and_after_closing(opener):
    with opener(max_graphs=2) as engine:
        feeds = [
            inputs(rows, columns, step) for step in range(4) for rows, columns in ((1, 8), (16, 8), (4, 3), (32, 64))
        ]
        results = [engine(item) for item in feeds]
    assert all(map(right, feeds, results))


def test_the_profile_tuned_for_the_nearest_shape_is_picked(opener):
    with opener() as engine:
        picked = [engine.session.pick_profile({"x": (rows, 8), "k": (rows, 8)}) for rows in (1, 3, 4, 5, 32)]
    assert picked == [0, 0, 0, 1, 1]


def test_streaming_keeps_order_while_the_caller_refills_one_pinned_buffer(opener):
    with opener() as engine:
        buffers = engine.pinned_inputs()
        buffers["k"][...] = 0

        def frames():
            for index in range(25):
                buffers["x"][...] = index
                yield buffers

        assert [float(result["y"][0, 0]) for result in engine.stream(frames())] == [2.0 * index for index in range(25)]


def test_an_abandoned_or_failed_stream_leaves_the_engine_usable(opener):
    with opener(streams=2) as engine:
        next(engine.stream(inputs(2, start=index) for index in itertools.count()))
        with pytest.raises(pipeline.InputError):
            list(engine.stream([inputs(2), inputs(99)]))
        assert right(inputs(2, start=5), engine(inputs(2, start=5)))


def test_strided_and_wider_arrays_are_converted(opener):
    feeds = {"x": np.arange(32.0).reshape(8, 4).T[::2], "k": np.full((2, 8), 3, np.int64)}
    with opener() as engine:
        assert right(feeds, engine(feeds))


def test_read_only_and_unaligned_arrays_are_taken(opener):
    feeds = inputs(2)
    feeds["x"] = np.frombuffer(b"." + feeds["x"].tobytes(), np.float32, offset=1).reshape(2, 8)
    with opener() as engine:
        assert right(feeds, engine(feeds))


@pytest.mark.parametrize("layer", ["double"], indirect=True)
def test_a_call_leaves_staging_to_the_driver(opener, driver_double):
    with opener() as engine:
        assert right(inputs(2), engine(inputs(2)))
    assert driver_double.pageable_copies == 2


@pytest.mark.parametrize("pinned_elsewhere", [False, True])
def test_a_large_streamed_input_may_be_refilled_at_once(opener, monkeypatch, pinned_elsewhere):
    monkeypatch.setattr(staging, "_LEAST_SHARED_BYTES", 1)
    feeds = [inputs(32, 64, start) for start in range(12)]
    with opener() as engine:
        x = np.empty((32, 64), np.float32)
        if pinned_elsewhere:
            pointer = engine.session.cuda.malloc_pinned(x.nbytes)
            x = np.ctypeslib.as_array((ctypes.c_float * x.size).from_address(pointer)).reshape(x.shape)

        def frames():
            for item in feeds:
                x[...] = item["x"]
                yield item | {"x": x}

        assert list(map(right, feeds, engine.stream(frames()))) == [True] * 12


def test_large_inputs_are_staged_whole_by_two_threads():
    source = np.random.default_rng(0).random((7, 100_003))
    staging.copy_into(target := np.zeros(source.shape, np.float16), source, shared=True)
    assert np.array_equal(target, source.astype(np.float16))
    source[-1, -1] = 1e6
    with pytest.raises(FloatingPointError):
        staging.copy_into(target, source, shared=True)


def test_wrong_inputs_are_refused_in_words(opener):
    good = inputs(2)
    wrong = [
        (inputs(33), "does not take x:33x8"),
        (good | {"x": good["x"][0]}, "does not take x:8"),
        ({"x": good["x"]}, "inputs are"),
        (good | {"x": good["x"].astype(np.uint8)}, "takes float32, not uint8"),
        (good | {"k": np.full((2, 8), 2**40)}, "int32 cannot hold"),
        (good | {"x": np.full((2, 8), 1e300)}, "float32 cannot hold"),
    ]
    with opener() as engine:
        for feeds, words in wrong:
            with pytest.raises(pipeline.InputError, match=words):
                engine(feeds)
        assert right(good, engine(good))
    with pytest.raises(pipeline.InputError, match="closed"):
        engine(good)


@pytest.mark.parametrize("offset", [0, 4])
def test_gpu_arrays_go_in_and_out(opener, offset):
    with opener() as engine:
        for step in range(3):
            feeds = inputs(2, start=step)
            x, y = DeviceArray(engine, feeds["x"], offset), DeviceArray(engine, np.zeros((2, 8), np.float32))
            for _ in range(3):
                assert engine(feeds | {"x": x}, out={"y": y})["y"] is y
                assert right(feeds, {"y": y.read()})
        x.__cuda_array_interface__["strides"] = (4, 8)
        with pytest.raises(pipeline.InputError, match="not contiguous"):
            engine(feeds | {"x": x})
        assert right(inputs(2, start=9), engine(inputs(2, start=9)))


@gpu
def test_threads_share_an_engine(tmp_path):
    run = pipeline.run(f"model.onnx={support.save(tmp_path / 'm.onnx', AFFINE)}", PROFILES, "stages=[build]")
    feeds = [inputs(2, start=index) for index in range(400)]
    with pipeline.open_engine(run.engine) as engine, ThreadPoolExecutor(4) as pool:
        assert all(map(right, feeds, pool.map(engine, feeds)))


@gpu
def test_torch_tensors_are_used_in_place(tmp_path):
    torch = pytest.importorskip("torch")
    run = pipeline.run(f"model.onnx={support.save(tmp_path / 'm.onnx', AFFINE)}", PROFILES, "stages=[build]")
    feeds, y = (
        {name: torch.from_numpy(array).cuda() for name, array in inputs(2).items()},
        torch.empty(2, 8, device="cuda"),
    )
    with pipeline.open_engine(run.folder) as engine:
        engine(feeds, out={"y": y})
    assert torch.equal(y, 2 * feeds["x"] + 1)


@pytest.mark.parametrize("layer", ["double"], indirect=True)
def test_graphs_and_memory_are_bounded_and_all_is_freed(opener, driver_double):
    engine = opener(max_graphs=3, pinned_bytes=64 << 10)
    kept = [engine(inputs(1 + step % 32, 64)) for step in range(200)]
    assert len(driver_double.graphs) == 3
    assert driver_double.launches > 0
    assert engine.pool.held_bytes <= 100 << 10
    engine.close()
    assert right(inputs(1, 64), kept[0])
    del kept
    gc.collect()
    assert driver_double.live() == 0


@pytest.mark.parametrize("layer", ["double"], indirect=True)
def test_the_check_of_data_with_many_shapes_keeps_few_graphs_but_one_for_each_corner(opener, driver_double):
    with opener(max_graphs=1000) as engine:

        def graphs_after(*shapes):
            feeds = [inputs(*shape) for shape in shapes for _ in range(2)]
            assert all(right(item, engine(item)) for item in feeds)
            return len(driver_double.graphs)

        with remote.checking(engine):
            assert graphs_after(*((7, columns) for columns in range(9, 49))) == 16
            assert graphs_after((32, 64)) == 17
        assert graphs_after((7, 50)) == 18


@pytest.mark.parametrize("layer", ["double"], indirect=True)
def test_a_shape_that_becomes_frequent_takes_the_graph_of_an_idle_one(opener, driver_double):
    with opener(max_graphs=1) as engine:
        engine(inputs(1))
        for _ in range(1010):
            engine(inputs(2))
    assert 0 < driver_double.launches < 20


@pytest.mark.parametrize("layer", ["double"], indirect=True)
def test_the_context_that_changes_shape_is_renewed_since_tensorrt_leaks_at_each_change(opener, driver_double):
    feeds = [inputs(1 + step % 2, start=step) for step in range(1200)]
    with opener(max_graphs=0) as engine:
        assert all(right(item, engine(item)) for item in feeds)
        with engine.lane_pool.reserve(1) as (lane,):
            context = lane.context(point := {"x": (1, 8), "k": (1, 8)})
            assert context.native.inner.changes <= 2 * 500  # two inputs
            assert all(lane.context(point) is context for _ in range(600))
    gc.collect()
    assert driver_double.live() == 0


@pytest.mark.parametrize("case", [cases.nonzero_output, cases.nms_output])
def test_outputs_whose_size_depends_on_the_data_use_an_allocator(case, driver_double, tmp_path):
    (tmp_path / "classic.plan").write_bytes(b"plan")
    tensorrt.register(tmp_path / "double", b"plan", case().SerializeToString())
    rng = np.random.default_rng(0)
    with pipeline.open_engine("classic.plan") as engine:
        for level in (0, 1, -1, 0):
            feeds = {name: (rng.random(item.shape) * level).astype(np.float32) for name, item in engine.inputs.items()}
            assert np.array_equal(engine(feeds)["y"], support.evaluate(support.ir.from_proto(case()), **feeds)["y"])
    assert driver_double.launches == 0


@pytest.fixture
def open_graph(layer, tmp_path):
    """Builds a graph as it is written, with one profile of (min, max) shapes, and opens it."""

    def build(text, opset=17, **ranges):
        graph, plan = support.save(tmp_path / "m.onnx", text, opset=opset), tmp_path / "m.plan"
        profile = {name: ShapeRange(low, high, high) for name, (low, high) in ranges.items()}
        builder.build(LibrarySpec(RTX), builder.BuildRequest(graph, plan, (profile,), BuilderSettings()))
        return pipeline.open_engine(plan, backend=RTX, cuda=layer)

    return build


def test_an_empty_cache_goes_in_from_the_host_or_the_gpu(open_graph):
    text = """g (float[1, past, 4] cache, float[1, 1, 4] x) => (float[1, total, 4] present, float[1, past, 4] old) {
        present = Concat<axis=1>(cache, x)  old = Neg(cache) }"""
    steps = np.arange(12, dtype=np.float32).reshape(3, 1, 1, 4)
    with open_graph(text, cache=((1, 0, 4), (1, 8, 4))) as engine:
        empty = engine.pinned_inputs({"cache": (1, 0, 4)})["cache"]
        interface = {"shape": (1, 0, 4), "typestr": "<f4", "data": (0, False), "version": 3}
        on_gpu = types.SimpleNamespace(__cuda_array_interface__=interface)
        for cache in (empty, np.zeros((1, 0, 4)), on_gpu):
            assert engine({"cache": cache, "x": steps[0]})["old"].shape == (1, 0, 4)
            assert engine({"cache": cache, "x": steps[0]}, out={"old": on_gpu})["old"] is on_gpu
            for x in steps:
                cache = engine({"cache": cache, "x": x})["present"]
            assert np.array_equal(cache, steps.reshape(1, 3, 4))


def test_an_output_that_tensorrt_writes_over_an_input_harms_the_callers_array_only_on_request(open_graph):
    text = """g (float[1, 2, 4, 16] cache, float[1, 2, 1, 16] update, int64[1] at) => (float[1, 2, 4, 16] present) {
        present = TensorScatter(cache, update, at) }"""
    cache = np.arange(128, dtype=np.float32).reshape(1, 2, 4, 16)
    feeds = {"cache": cache, "update": np.full((1, 2, 1, 16), -1, np.float32), "at": np.array([2])}
    expected = np.where(np.arange(4)[:, None] == 2, -1, cache)
    with open_graph(text, opset=24) as engine:
        assert engine.session.aliases == {"present": "cache"}
        mine, other = DeviceArray(engine, cache), DeviceArray(engine, 0 * cache)
        for given in (cache, cache, cache, mine, mine):
            assert np.array_equal(engine(feeds | {"cache": given})["present"], expected)
        for given in (cache, mine):
            engine(feeds | {"cache": given}, out={"present": other})
            assert np.array_equal(other.read(), expected)
        assert np.array_equal(mine.read(), cache)
        engine(feeds | {"cache": mine}, out={"present": mine})
        assert np.array_equal(mine.read(), expected)


def test_an_input_that_nothing_reads_and_an_output_that_is_a_shape_work(open_graph):
    text = "g (float[n, 4] x, float[m] unread) => (float[n, 4] y, int64[2] size) { y = Neg(x)  size = Shape(x) }"
    with open_graph(text, x=((1, 4), (8, 4)), unread=((0,), (0,))) as engine:
        for rows in (2, 2, 2, 5):
            outputs = engine({"x": np.ones((rows, 4), np.float32), "unread": np.zeros(0, np.float32)})
            assert (outputs["y"].tolist(), outputs["size"].tolist()) == ([[-1] * 4] * rows, [rows, 4])


def test_shapes_that_the_profile_allows_but_the_graph_does_not_are_refused(open_graph):
    text = "g (float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }"
    with open_graph(text, a=((2,), (8,)), b=((2,), (8,))) as engine:
        with pytest.raises(pipeline.InputError, match="cannot run a:3"):
            engine({"a": np.ones(3), "b": np.ones(4)})
        assert engine({"a": np.ones(3), "b": np.ones(3)})["y"].tolist() == [2, 2, 2]


def test_without_a_gpu_opening_says_so(conv):
    with pytest.raises(pipeline.InputError, match="no GPU"):
        pipeline.open_engine(pipeline.run(conv, "stages=[build]").folder)
