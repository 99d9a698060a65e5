"""Recognizes the elementwise nodes whose second operand a fused fp32 convolution may read before it is written.

TensorRT fuses such a node into the convolution's kernel, and launches that while the kernel before it still runs
(programmatic dependent launch). The fused kernel waits for the convolution's own input, but not for the other operand.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator

import onnx_ir as ir

from pipeline.graph.edit import DT, PRODUCT_OPS, is_op
from pipeline.graph.faults.patterns import is_made_of_weights, quantized_weights

JOINING_OPS = ("Add", "Sub", "Mul", "Div", "Min", "Max", "Sum")
_FUSED_OPS = frozenset(
    """Abs BatchNormalization Cast Clip Elu Erf Exp Gelu HardSigmoid HardSwish Identity LeakyRelu Log Mish Neg Pow
    PRelu Reciprocal Relu Selu Sigmoid Softplus Sqrt Tanh""".split()  # noqa: SIM905
) | {*JOINING_OPS}
_OWN_KERNEL_OPS = PRODUCT_OPS | {"GlobalAveragePool", "ReduceMean"}
# Both searches are bounded, so that their cost for a whole graph is linear. A longer skip connection then matches.
_MOST_FUSED_VALUES = 12
_MOST_EARLIER_VALUES = 400


def joins_convolution_and_recent_tensor(node: ir.Node, *, any_type: bool = False) -> bool:
    """Recognize a node that joins an fp32 convolution's result with a tensor that may be written just before it.

    The sum of two convolutions is one. An ordinary residual is not, as a whole convolution has read it by then.
    `any_type` is for a graph whose precision is yet to be set.
    """
    operands = _computed_inputs(node) if is_op(node, *JOINING_OPS) else []
    return any(
        not _is_safe_to_read(other, convolution)
        for result, other in itertools.permutations(operands, 2)
        for convolution in _fused_convolutions(result)
        if any_type or convolution.outputs[0].dtype == DT.FLOAT
    )


def _computed_inputs(node: ir.Node | None) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None and not is_made_of_weights(value)] if node else []


def _fused_convolutions(result: ir.Value) -> Iterator[ir.Node]:
    """Yields the float convolutions from which only elementwise nodes lead to this value."""
    waiting = deque([result])
    for _ in range(_MOST_FUSED_VALUES):
        node = waiting.popleft().producer() if waiting else None
        if node and is_op(node, "Conv", "ConvTranspose"):
            if not quantized_weights(node):
                yield node
        elif is_op(node, *_FUSED_OPS):
            waiting.extend(_computed_inputs(node))


def _is_safe_to_read(other: ir.Value, convolution: ir.Node) -> bool:
    """Tells whether a value is made from the convolution's result, or was read by a kernel that comes before it."""
    if any(value is convolution.outputs[0] for value, _ in _earlier_values(other)):
        return True
    data = convolution.inputs[0]
    return data is not None and (other, True) in _earlier_values(data)


def _earlier_values(value: ir.Value) -> Iterator[tuple[ir.Value, bool]]:
    """Yields a value and the nearest that it is computed from, each with whether a whole kernel lies between."""
    waiting, seen = deque([(value, False)]), {(value, False)}
    while waiting and len(seen) < _MOST_EARLIER_VALUES:
        value, has_kernel = waiting.popleft()
        yield value, has_kernel
        node = value.producer()
        for source in _computed_inputs(node):
            if (entry := (source, has_kernel or is_op(node, *_OWN_KERNEL_OPS))) not in seen:
                seen.add(entry)
                waiting.append(entry)
