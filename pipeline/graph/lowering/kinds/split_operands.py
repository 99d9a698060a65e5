"""Gets fp32's accuracy from products that round their operands to TF32, which has 11 significant bits.

Each operand is the sum of a high part, which TF32 holds exactly, and a low part that is 2,000 times smaller. Of the
four products of the parts, three matter, and rounding a low part costs about what fp32's own rounding does.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import PRODUCT_OPS
from pipeline.graph.faults.patterns import EXACT_IN_TF32
from pipeline.graph.lowering.kinds import function_body, gru
from pipeline.graph.lowering.rule import ANY, Kind
from pipeline.graph.lowering.site import DeclinedError, Results, Site

# Adding this multiple of a number to it, and taking that away again, rounds off the 13 bits that TF32 lacks. The
# multiple is exact, so a fused multiply-add gives the same.
_SHIFT = np.float32(2**13)
_LARGEST = np.float32(1e34)  # beyond it the multiple overflows, so such a number is not split


@dataclass(frozen=True)
class _Parts:
    high: ir.Value
    low: ir.Value
    finite_high: ir.Value  # for the products with a low part, whose zeros would turn an infinity into a NaN


def _split(site: Site, value: ir.Value) -> _Parts:
    op = site.op
    if value.const_value is not None and (np.abs(data := site.fixed(value)) < _LARGEST).all():
        rounded = data * _SHIFT + data - data * _SHIFT
        high = site.constant(rounded)
        return _Parts(high, site.constant(data - rounded), high)
    magnitude = op.Abs(value)
    ordinary = op.Where(op.Less(magnitude, _LARGEST), value, 0)
    shifted = op.Mul(ordinary, _SHIFT)
    low = op.Sub(ordinary, op.Sub(op.Add(shifted, ordinary), shifted))
    high = op.Sub(value, low)
    return _Parts(high, low, op.Where(op.Less(magnitude, np.inf), high, 0))


def _three_products(site: Site) -> Results:
    if site.node.op_type == "Einsum" and len(site.node.inputs) > 2:
        raise DeclinedError("it multiplies more than two tensors")
    left, right = _split(site, site.input(0)), _split(site, site.input(1))
    with site.marked(EXACT_IN_TF32, "true"):
        (main,) = site.again([left.high, right.high, site.optional(2)])
        (left_rest,), (right_rest,) = (
            site.again([left.low, right.finite_high]),
            site.again([left.finite_high, right.low]),
        )
    return site.op.Add(main, site.op.Add(left_rest, right_rest))


def _no_access(site: Site) -> Results:
    raise DeclinedError("its products are inside TensorRT's own layer")


KIND = Kind(
    "split_operands",
    "three products of its operands' high and low parts",
    {
        **dict.fromkeys((*PRODUCT_OPS, "Einsum"), _three_products),
        # These two are written out first, and their products are split in the next pass.
        "Attention": function_body.KIND.rules[ANY],
        "GRU": gru.KIND.rules["GRU"],
        **dict.fromkeys(("LSTM", "RNN"), _no_access),
    },
)
