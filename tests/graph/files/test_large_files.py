"""Large files are read and written a tensor at a time, and come out as protobuf would write them."""

import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import onnx_ir as ir
import pytest

from pipeline.core.errors import InputError
from pipeline.graph.edit import DT
from pipeline.graph.files import load, normalize
from pipeline.graph.precision import mixed
from tests import support

TEXT = "g (float[2,64] x) => (float[2,64] y) { a = MatMul(x, w) b = Add(a, bias) c = MatMul(b, v) y = Add(c, u) }"


@pytest.fixture
def saved(tmp_path):
    path = support.save(tmp_path / "m.onnx", TEXT, w=(64, 64), bias=(64,), v=(64, 64), u=(2, 64))
    proto = onnx.load(path)
    proto.graph.initializer[0].doc_string = "after the bytes"
    proto.graph.initializer[2].data_location = onnx.TensorProto.DEFAULT
    proto.graph.initializer.extend(
        [
            onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [600], [0.5] * 600),
            onnx.numpy_helper.from_array(np.arange(4097).astype(ml_dtypes.int4), "packed"),
            onnx.numpy_helper.from_array(np.arange(4096).astype(ml_dtypes.bfloat16), "brain"),
        ]
    )
    onnx.save(proto, path)
    return path


def stream(monkeypatch):
    monkeypatch.setattr(load, "STREAM_FROM_BYTES", 0)


@pytest.mark.parametrize("converted", [False, True])
def test_streaming_changes_no_byte(saved, monkeypatch, converted):
    def written():
        model = load.load(saved)
        if converted:
            mixed.narrow(normalize.normalize(model), DT.FLOAT16, {})
        load.save(model, saved.with_name("out.onnx"))
        return saved.with_name("out.onnx").read_bytes()

    whole = written()
    stream(monkeypatch)
    assert isinstance(load.load(saved).graph.initializers["w"].const_value, ir.LazyTensor)
    assert written() == whole


@pytest.mark.windows
@pytest.mark.parametrize("external", [False, True])
def test_converting_never_holds_all_the_weights(tmp_path, monkeypatch, external):
    steps = " ".join(f"v{n + 1} = MatMul(v{n}, w{n})" for n in range(40))
    weights = {f"w{n}": np.ones((256, 256), np.float32) for n in range(40)}
    path = support.save(tmp_path / "m.onnx", f"g (float[1,256] v0) => (float[1,256] v40) {{ {steps} }}", **weights)
    size = path.stat().st_size
    onnx.save(onnx.load(path), path, save_as_external_data=external)
    stream(monkeypatch)
    tracemalloc.start()
    model = normalize.load_normalized(path)
    mixed.narrow(model, DT.FLOAT16, {})
    load.save(model, tmp_path / "half.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 4
    assert onnx.numpy_helper.to_array(onnx.load(tmp_path / "half.onnx").graph.initializer[-1]).min() == 1


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: bytes(len(data))])
def test_a_damaged_file_is_refused(saved, monkeypatch, damage):
    stream(monkeypatch)
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(InputError, match="truncated"):
        load.load(saved)


def test_weights_are_not_read_from_a_file_that_has_changed(saved, monkeypatch):
    stream(monkeypatch)
    model = load.load(saved)
    saved.write_bytes(b"\x08\x08" + saved.read_bytes())
    with pytest.raises(InputError, match="changed while it was in use"):
        model.graph.initializers["w"].const_value.numpy()
