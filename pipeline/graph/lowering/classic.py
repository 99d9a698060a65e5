"""Says whether classic TensorRT takes an operator, by onnx-tensorrt's docs/operators.md for TensorRT 10.15.

It cannot be asked without a GPU, and none of this has been tried on it.
"""

from __future__ import annotations

import onnx

VERSION = "10.15"
_NEWEST_OPSET = 24
_REFUSED = frozenset(
    """AffineGrid Bernoulli BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im Compress
    ConcatFromSequence ConvInteger DFT Det DynamicQuantizeLinear ImageDecoder MatMulInteger MaxRoiPool MaxUnpool
    MelWeightMatrix Multinomial NegativeLogLikelihoodLoss Optional OptionalGetElement OptionalHasElement QLinearConv
    QLinearMatMul RegexFullMatch SequenceAt SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength
    SequenceMap SoftmaxCrossEntropyLoss SplitToSequence StringConcat StringNormalizer StringSplit TfIdfVectorizer
    Unique""".split()  # noqa: SIM905
)
_LIMITS = {
    "Attention": "with four dimensions, one output, and no cache or softcap",
    "AveragePool": "without dilations",
    "DeformConv": "in one or two dimensions, with even padding",
    "DequantizeLinear": "with a zero point of 0",
    "Dropout": "outside training",
    "GridSample": "on images, not volumes",
    "If": "with branches of equal rank",
    "LayerNormalization": "with one output",
    "LSTM": "with layout 0, and the same activations in both directions",
    "Loop": "with carried values of constant shape",
    "LpPool": "without dilations",
    "MaxPool": "without dilations or indices",
    "QuantizeLinear": "with a zero point of 0",
    "Resize": "without antialiasing or cropping",
    "STFT": "on real input, with a constant window and step",
    "ScatterND": "without a reduction",
    "TopK": "with K up to 3840",
}


def takes(op: str, domain: str = "") -> bool | None:
    """Tell whether classic TensorRT takes an operator.

    None for other domains, and for operators newer than the table.
    """
    if domain or not onnx.defs.has(op, _NEWEST_OPSET) or op in ("Swish", "TensorScatter"):
        return None
    return op not in _REFUSED


def verdict(op: str, domain: str = "", *, lacking: bool = True) -> str:
    """Word what classic TensorRT does with an operator. Without `lacking`, only this use of it was refused."""
    taken = takes(op, domain)
    if taken is None:
        return f"classic TensorRT {VERSION} does not list it"
    if not taken:
        return f"classic TensorRT {VERSION} does not take it either"
    if op in _LIMITS:
        return f"classic TensorRT {VERSION} takes it only {_LIMITS[op]}"
    return f"classic TensorRT {VERSION} " + (
        "takes it" if lacking else "has the operator, but may refuse this node too"
    )
