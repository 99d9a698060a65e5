"""`explain` leads with a failure. CASES are made up, in the forms that other versions of TensorRT print."""

from pathlib import Path

import onnx
import onnx.parser
import pytest

from pipeline.report.advice import rules
from pipeline.report.advice.from_files import gather
from tests import support
from tests.trt.test_trtexec import read

NO_CACHE = "[I] [TRT] Local timing cache in use. Profiling results in this builder pass will not be stored.\n"
BUILD_END = """
[E] Error[2]: [builder.cpp::buildSerializedNetwork::751] Error Code 2: Internal Error (Assertion engine != nullptr failed. )
[E] Engine could not be created from network
[E] Building engine failed
[E] Engine set up failed
&&&& FAILED TensorRT.trtexec [TensorRT v8502] # trtexec --onnx=net.onnx
"""  # noqa: E501
NO_PLUGIN = 'creator && "Plugin not found, are the plugin name, version, and namespace correct?"'
NO_KERNEL = (
    "[E] Error[10]: IBuilder::buildSerializedNetwork: Error Code 10: Internal Error "
    "(Could not find any implementation for node {ForeignNode[/head/Reshape.../head/Concat_3]}.)"
)
NO_MEMORY = "[W] [TRT] Skipping tactic 0 due to insufficient memory on requested size of 1000 detected for tactic 0.\n"
PARSE_8 = f"""
[01/02/2023-10:00:00] [I] [TRT] No importer registered for op: Warp. Attempting to import as plugin.
[01/02/2023-10:00:00] [E] [TRT] 3: getPluginCreator could not find plugin: Warp version: 1
[01/02/2023-10:00:00] [E] [TRT] ModelImporter.cpp:720: While parsing node number 12 [Warp -> "warped"]:
[01/02/2023-10:00:00] [E] [TRT] ModelImporter.cpp:721: --- Begin node ---
[01/02/2023-10:00:00] [E] [TRT] ModelImporter.cpp:722: input: "x"
output: "warped"
name: "/flow/Warp"
op_type: "Warp"
attribute {{
  name: "mode"
}}

[01/02/2023-10:00:00] [E] [TRT] ModelImporter.cpp:723: --- End node ---
[01/02/2023-10:00:00] [E] [TRT] ModelImporter.cpp:726: ERROR: builtin_op_importers.cpp:4643 In function importPlugin:
[8] Assertion failed: {NO_PLUGIN}
[01/02/2023-10:00:00] [E] Failed to parse onnx file
[01/02/2023-10:00:00] [E] Parsing model failed
&&&& FAILED TensorRT.trtexec [TensorRT v8003] # trtexec --onnx=net.onnx
"""
# For each log: words of the title, of the cause and of the fix.
CASES = {
    "no plugin, version 8": (PARSE_8, "parsed at Warp node '/flow/Warp'", "no such operator", "--staticPlugins"),
    "a node with no name": (
        PARSE_8.replace('name: "/flow/Warp"\n', ""),
        "Warp node number 12, which makes 'warped'",
        "no such operator",
        "plugin",
    ),
    "several nodes, from the API of version 10": (
        "".join(
            f"In node {n} with name: /w{n} and operator: Warp (checkPlugin): INVALID_NODE: {NO_PLUGIN}\n"
            for n in (3, 9)
        )
        + "[TRT] [E] 4: Error Code 4: Internal Error (Network must have at least one output)",
        "Warp node '/w3'",
        "Also refused: Warp node '/w9'",
        "plugin",
    ),
    "cut short": (PARSE_8.partition("attribute")[0], "Warp node '/flow/Warp'", "has no error", "--verbose"),
    "a computed constant": (
        "[E] In node 70 with name: mean and operator: ReduceMean (reduceTensor): UNSUPPORTED_NODE: Assertion failed: "
        "inputAxes.is_weights(): Axis input must be an initializer!",
        "ReduceMean node 'mean'",
        "needs a constant",
        "Fold",
    ),
    "no kernel": (NO_CACHE + NO_KERNEL + BUILD_END, "from '/head/Reshape' to '/head/Concat_3'", "no kernel", "fp32"),
    "no memory": (
        NO_CACHE
        + "[E] Error[1]: [defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)\n"
        + NO_KERNEL
        + BUILD_END,
        "The build failed at the fused nodes",
        "too little free memory",
        "smaller max shapes",
    ),
    "no workspace": ("[I] Workspace: 16 MiB\n" + NO_MEMORY + NO_KERNEL + BUILD_END, "build", "workspace", "Raise"),
    "a batch fixed inside": (
        "[E] Error[4]: [shapeCompiler.cpp::evaluateShapeChecks::1276] Error Code 4: Internal Error (kOPT values for "
        "profile 0 violate shape constraints: IShuffleLayer /neck/Reshape_7: reshaping failed for tensor: t reshape "
        "would change volume 64 to 16)" + BUILD_END,
        "The build failed at node '/neck/Reshape_7'",
        "volume 64 to 16",
        "export it again",
    ),
    "shapes for a fixed model": (
        "[E] Static model does not take explicit shapes since the shape of inference tensors will be determined by the "
        "model itself\n[E] Network And Config setup failed",
        "The build failed",
        "shapes are fixed",
        "Leave out",
    ),
    "an old GPU": (
        "[TRT] [E] IBuilder::buildSerializedNetwork: Error Code 9: API Usage Error (Target GPU SM 61 is not supported "
        "by this TensorRT release. In checkCurrentSMEnabled at /_src/builderHelpers.cpp:718)",
        "failed",
        "SM 61",
        "Pascal",
    ),
    "another version's engine": (
        "[TRT] [E] 6: The engine plan file is not compatible with this version of TensorRT, expecting library version "
        "8.2.3 got 8.2.1, please rebuild.\n"
        "[TRT] [E] 4: Error Code 4: Internal Error (Engine deserialization failed.)",
        "could not be loaded",
        "got 8.2.1",
        "Build it again",
    ),
    "an error nobody has seen": ("[E] [TRT] The flux is too high" + BUILD_END, "build failed", "flux", "--verbose"),
    "only stdout was saved": ("&&&& FAILED TensorRT.trtexec # trtexec --onnx=a.onnx", "failed", "stderr", "again"),
}


@pytest.mark.parametrize("case", CASES)
def test_a_failed_log_gives_the_node_the_cause_and_the_fix(case):
    log, title, cause, fix = CASES[case]
    (found,) = rules.explain(read(log))
    assert found.level == "failed"
    assert title in found.title
    assert cause in found.numbers
    assert fix in found.action


@pytest.mark.parametrize("ending", ["&&&& PASSED TensorRT.trtexec # trtexec --fp16", "[I] Engine built in 3.5 sec."])
def test_errors_that_the_build_outlived_are_no_failure(ending):
    log = "[E] Error[2]: [virtualMemoryBuffer.cpp::resize::1] Error Code 2: OutOfMemory (no further information)\n"
    assert [item.level for item in rules.explain(read(log + NO_MEMORY + ending))] == ["harmless"]


REAL = {
    "plugin": ("(float[1,4] x) => (float[1,4] y) { y = mine.Warp(x) }", "Warp node 'n0'", "no such operator"),
    "axes": ("(float[1,4] x, int64[1] a) => (float[1,1] y) { y = ReduceMean(x, a) }", "'n0'", "needs a constant"),
    "shapes": ("(float[2,4] x, float[3,5] z) => (float[2,4] y) { y = Add(x, z) }", "Add node 'n0'", "do not fit"),
    "types": ("(float[2] x, float16[2] z) => (float[2] y) { y = Add(x, z) }", "Add node 'n0'", "in these types"),
    "no profile": ("(float[N,4] x) => (float[N,4] y) { y = Relu(x) }", "The build failed", "no range was given"),
}
BUILD_EACH = """
import os, sys, tensorrt_rtx as trt
logger = trt.Logger(trt.Logger.WARNING)
for name in sys.argv[1:]:
    os.dup2(os.open(name + ".log", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    if parser.parse_from_file(name + ".onnx"):
        builder.build_serialized_network(network, builder.create_builder_config())
"""


def test_what_the_installed_tensorrt_really_logs():
    for name, (graph, _, _) in REAL.items():
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18, "mine": 1]> g {graph}')
        model.graph.node[0].name = "n0"
        onnx.save(model, f"{name}.onnx")
    support.python("-c", BUILD_EACH, *REAL).ok()
    for name, (_, title, cause) in REAL.items():
        (found,) = rules.explain(gather([Path(f"{name}.log")])[0])
        assert (title in found.title, cause in found.numbers, "/_src/" in found.numbers) == (True, True, False), found


def test_the_failure_is_printed_before_any_advice(cli):
    Path("log.txt").write_text("[W] Your ONNX model has been generated with INT64 weights" + PARSE_8, encoding="utf-8")
    out = cli("explain", "log.txt").ok().out
    assert out.index("could not be parsed at Warp node '/flow/Warp'") < out.index("fix: Load") < out.index("1. INT64")


def test_our_own_failed_run_is_explained(cli):
    model = support.proto(support.CONV, w=(8, 3, 3, 3))
    model.graph.node[-1].CopyFrom(
        onnx.helper.make_node("Warp", model.graph.node[-1].input, ["y"], name="odd_one", domain="mine")
    )
    model.opset_import.add(domain="mine", version=1)
    onnx.save(model, "m.onnx")
    run = cli("model.onnx=m.onnx").refused("odd_one")
    out = cli("explain", run.folder).ok().out
    assert "odd_one" in out
    assert run.record["error"]["fix"][1:] in out
    assert "Nothing here calls for advice" not in out
