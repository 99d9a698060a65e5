"""Compares the size of engines with 4-bit weights to that of fp16 engines: python -m benchmarks.int4

The models have the layers and sizes of SmolLM2-135M and of BERT-base, with random weights. Nothing is verified, so
every matrix stays in 4 bits. TensorRT-RTX 1.7 needs no GPU for this.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

from benchmarks import harness
from benchmarks.harness import Row
from pipeline import api
from pipeline.core.units import MIB


@dataclass(frozen=True)
class TransformerShape:
    """Holds the sizes of a transformer. With `is_decoder` it has a gated feed-forward layer and a tied output layer."""

    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int
    is_decoder: bool


SMOLLM2 = TransformerShape(layers=30, width=576, inner=1536, heads=9, key_heads=3, vocabulary=49152, is_decoder=True)
BERT = TransformerShape(layers=12, width=768, inner=3072, heads=12, key_heads=12, vocabulary=30522, is_decoder=False)
_LAYER = """
    n# = LayerNormalization(x#, gain)
    q# = MatMul(n#, wq#) k# = MatMul(n#, wk#) v# = MatMul(n#, wv#)
    qs# = Reshape(q#, heads) ks# = Reshape(k#, heads) vs# = Reshape(v#, heads)
    qt# = Transpose<perm=[0,2,3,1,4]>(qs#) kt# = Transpose<perm=[0,2,3,4,1]>(ks#) vt# = Transpose<perm=[0,2,3,1,4]>(vs#)
    s# = MatMul(qt#, kt#) p# = Softmax(s#) a# = MatMul(p#, vt#)
    at# = Transpose<perm=[0,3,1,2,4]>(a#) joined# = Reshape(at#, rows)
    o# = MatMul(joined#, wo#) r# = Add(x#, o#)
    m# = LayerNormalization(r#, gain)
    up# = MatMul(m#, wup#) {gate} on# = Sigmoid(gate#) h# = Mul(up#, on#)
    down# = MatMul(h#, wdown#) {result} = Add(r#, down#)
"""


def write_model(shape: TransformerShape, path: Path) -> Path:
    """Writes a transformer with these sizes. It has no positions and no mask, which hold next to no weights."""
    rng, width, head = np.random.default_rng(0), shape.width, shape.width // shape.heads
    sizes = {"table": (shape.vocabulary, width)}
    by_layer = dict.fromkeys(("wq", "wo"), (width, width)) | dict.fromkeys(
        ("wk", "wv"), (width, head * shape.key_heads)
    )
    by_layer |= {"wup": (width, shape.inner), "wdown": (shape.inner, width)}
    by_layer |= {"wgate": (width, shape.inner)} if shape.is_decoder else {}
    gate, text = (
        "gate# = MatMul(m#, wgate#)" if shape.is_decoder else "gate# = Identity(up#)",
        "x0 = Gather(table, ids)",
    )
    for layer in range(shape.layers):
        text += _LAYER.format(gate=gate, result=f"x{layer + 1}").replace("#", str(layer))
        sizes |= {f"{name}{layer}": size for name, size in by_layer.items()}
    text += f"last = LayerNormalization(x{shape.layers}, gain) "
    text += "turned = Transpose(table) y = MatMul(last, turned)" if shape.is_decoder else "y = Identity(last)"
    signature = f"(int64[1,16] ids) => (float[1,16,{shape.vocabulary if shape.is_decoder else width}] y)"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> transformer {signature} {{ {text} }}')
    arrays = {name: 0.02 * rng.standard_normal(size, np.float32) for name, size in sizes.items()}
    arrays |= {"gain": np.ones(width, np.float32), "rows": np.array([0, 0, width])}
    arrays["heads"] = np.array([0, 0, shape.key_heads, -1, head])
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in arrays.items())
    onnx.save(model, path)
    return path


def _engine_mib(model: Path, precision: str, arguments: argparse.Namespace) -> float:
    overrides = (f"model.onnx={model.as_posix()}", f"engines_dir={(model.parent / 'store').as_posix()}")
    run = api.run(
        *overrides, f"precision={precision}", "stages=[build]", folder=arguments.out / f"{model.stem}-{precision}"
    )
    if run.exit_code or not (size_bytes := run.record["stages"]["build"].get("engine_bytes")):
        raise RuntimeError(f"{model.stem} was not built in {precision}: see {run.folder}")
    return float(size_bytes / MIB)


def _against_fp16(title: str, model: Path, arguments: argparse.Namespace) -> Row:
    int4, fp16 = (_engine_mib(model, precision, arguments) for precision in ("int4", "fp16"))
    return Row(f"{title}, int4 engine", "the fp16 engine", int4, fp16, "MiB", {"ratio": int4 / fp16})


def decoder(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Compares the engines of a language model with a tied embedding."""
    yield _against_fp16("SmolLM2-135M's shape", write_model(SMOLLM2, scratch / "decoder.onnx"), arguments)


def encoder(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Compares the engines of a text encoder."""
    yield _against_fp16("BERT-base's shape", write_model(BERT, scratch / "encoder.onnx"), arguments)


def packed(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Compares an engine with the file that it is built from, whose weights onnxruntime has packed into 4 bits."""
    model = onnx.load(write_model(BERT, path := scratch / "packed.onnx"))
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, op_types_to_quantize=("MatMul", "Gather"))
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    sizes = _engine_mib(path, "native", arguments), path.stat().st_size / MIB
    yield Row("BERT-base's shape as MatMulNBits, native engine", "its ONNX file", *sizes, "MiB")


if __name__ == "__main__":
    harness.main([decoder, encoder, packed], argparse.ArgumentParser(description=__doc__), "int4")
