"""A chain at run time. Each test runs on the double, and again on a real GPU."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import pipeline
from pipeline.core.record.parts import StepCondition
from pipeline.runtime.chain import Chain
from tests import support
from tests.runtime.test_runtime import DeviceArray

PARTS = {
    "double": "g (float[n, 4] x) => (float[n, 4] doubled) { doubled = Add(x, x) }",
    "square": "g (float[n, 4] doubled) => (float[n, 4] squared) { squared = Mul(doubled, doubled) }",
    "shift": "g (float[n, 4] squared, float[n, 4] k) => (float[n, 4] y) { y = Add(squared, k) }",
}


@pytest.fixture(params=["double", pytest.param("real", marks=pytest.mark.gpu)])
def run(request):
    """Builds y = (2x)^2 + k, as two engines and then a step on onnxruntime."""
    if request.param == "double":
        request.getfixturevalue("driver_double")
    words = [f"model.parts.{name}.onnx={support.save(f'{name}.onnx', text)}" for name, text in PARTS.items()]
    built = pipeline.run(
        *words, "model.parts.shift.runtime=onnxruntime", "model.outputs=[y,squared]", "batch=[1,2,4]", "stages=[build]"
    )
    assert built.exit_code == 0, built.record["error"]
    return built


def inputs(rows, start=0):
    return {"x": np.arange(start, start + rows * 4, dtype=np.float32).reshape(rows, 4), "k": np.ones((rows, 4))}


def expected(feeds):
    return (2 * feeds["x"]) ** 2 + 1


def test_a_chain_is_called_as_an_engine_is_and_keeps_tensors_on_the_gpu_between_engines(run, monkeypatch):
    with pipeline.open_engine(run.folder) as chain:
        assert {name: tensor.shape for name, tensor in chain.inputs.items()} == {"x": (-1, 4), "k": (-1, 4)}
        assert list(chain.outputs) == ["y", "squared"]
        cuda, downloads = chain.engines["double"].session.cuda, []
        copy_out = cuda.copy_out
        monkeypatch.setattr(cuda, "copy_out", lambda *arguments: (downloads.append(arguments), copy_out(*arguments)))
        calls = [inputs(rows, start) for start in range(4) for rows in (2, 1, 4)]  # later ones replay CUDA graphs
        results = [chain(feeds) for feeds in calls]
        assert len(downloads) == len(calls)  # of `squared` alone

        def refilled():
            for feeds in calls[::3]:
                buffer["x"][...] = feeds["x"]
                yield buffer

        buffer = inputs(2)
        streamed = list(chain.stream(refilled()))
        on_gpu = chain(calls[0] | {"x": DeviceArray(chain.engines["double"], calls[0]["x"])})
        for wrong, phrase in [
            ({"x": calls[0]["x"]}, "the model's inputs are"),
            (inputs(5), "part 'double': the engine does not take x:5x4"),
            (inputs(2) | {"k": np.ones((2, 4), np.uint8)}, "takes float32, not uint8"),
            (inputs(2) | {"k": np.ones((3, 4))}, "part 'shift' cannot run"),
        ]:
            with pytest.raises(pipeline.InputError, match=phrase):
                chain(wrong)
        after_errors = chain(calls[0])
    pairs = zip([*calls, *calls[::3], calls[0], calls[0]], [*results, *streamed, on_gpu, after_errors], strict=True)
    assert all(np.array_equal(outputs["y"], expected(feeds)) for feeds, outputs in pairs)
    with pytest.raises(pipeline.InputError, match="closed"):
        chain(calls[0])
    support.save("shift.onnx", PARTS["shift"].replace("Add", "Sub"))
    with pytest.raises(pipeline.InputError, match="changed or removed since it was verified as part 'shift'"):
        pipeline.open_engine(run.folder)


def test_steps_follow_their_condition_and_an_engine_can_leave_other_shapes_to_onnxruntime(run, caplog):
    def warned_of():
        return [record.args[0] for record in caplog.records if record.name == "pipeline.runtime.chain"]

    support.save("negate.onnx", "g (float[n, 4] x) => (float[n, 4] doubled) { doubled = Neg(x) }")
    with pipeline.open_engine(run.folder) as opened:
        double, square, shift = opened.layout.steps
        steps = (
            replace(double, when=StepCondition("twice", True), cpu_graph=True),
            replace(double, part="negate", runtime="onnxruntime", when=StepCondition("twice", False)),
            replace(square, cpu_graph=True),
            shift,
        )
        layout = replace(opened.layout, inputs=("x", "k", "twice"), steps=steps)
        chain = Chain(layout, opened.engines, {name: Path(f"{name}.onnx") for name in (*PARTS, "negate")})
        feeds = inputs(2)
        assert np.array_equal(chain(feeds | {"twice": np.array(True)})["y"], expected(feeds))
        assert np.array_equal(chain(feeds | {"twice": np.array(False)})["y"], feeds["x"] ** 2 + 1)
        assert warned_of() == []
        for _ in range(2):
            assert np.array_equal(chain(inputs(9) | {"twice": np.array(True)})["y"], expected(inputs(9)))
        assert warned_of() == ["double", "square"]
