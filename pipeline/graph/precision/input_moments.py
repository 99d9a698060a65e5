"""Measures how the inputs of each matrix product vary together, which says what an error in its weights will cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from pipeline.core.errors import InputError
from pipeline.core.units import GIB
from pipeline.graph.edit import DT, attribute, expose
from pipeline.graph.execution import cpu
from pipeline.graph.precision.calibrate import Batches
from pipeline.graph.precision.retype import retype
from pipeline.graph.precision.weight_only import WeightMatrix

_BYTES_IN_A_PASS = GIB  # a larger model reads the data once for each such part of its moments
_ROWS_PER_INPUT = 16  # a product has seen enough once it has this many rows for each of its inputs
_LEAST_BATCHES = 8
# Shares of the mean square that are added to each input's own. A tied table is also read plainly, by its Gather, so
# its weights must stay closer to what they were.
_DAMPING, _TIED_DAMPING = 0.01, 0.1


class _Sums:
    """Adds up the products of every two elements in the rows of one tensor."""

    def __init__(self, depth: int) -> None:
        self.products, self.rows, self.batches = np.zeros((depth, depth), np.float32), 0, 0

    @property
    def has_enough(self) -> bool:
        return self.batches >= _LEAST_BATCHES and self.rows >= _ROWS_PER_INPUT * len(self.products)

    def add(self, array: np.ndarray) -> None:
        rows = array.reshape(-1, len(self.products))
        self.products += rows.T @ rows
        self.rows += len(rows)
        self.batches += 1

    def moments(self, damping: float) -> np.ndarray | None:
        """Returns the mean products, or None if only zeros were seen.

        Few rows show correlations that are not there, so the fewer there were, the more the diagonal counts.
        """
        squares = np.diag(self.products)
        if not squares.any():
            return None
        return (self.products + np.diag(squares * (len(squares) / self.rows) + damping * squares.mean())) / self.rows


def measure(
    model: ir.Model, matrices: Sequence[WeightMatrix], batches: Batches
) -> Iterator[tuple[WeightMatrix, np.ndarray | None]]:
    """Yields each matrix with the moments of what it is multiplied by, or with None if there are none."""
    exact = model.clone()
    retype(exact, lambda node: DT.FLOAT)
    nodes = {node.name: node for node in exact.graph}
    by_input: dict[str, list[WeightMatrix]] = {}
    for matrix in matrices:
        product = next((node for node in matrix.products if not attribute(node, "transA")), None)
        if product is not None and (data := nodes[product.name].inputs[0]) is not None:
            by_input.setdefault(str(data.name), []).append(matrix)
        else:
            yield matrix, None
    for depths in _passes({name: sharing[0].depth for name, sharing in by_input.items()}):
        for name, sums in _summed(exact, depths, batches).items():
            for matrix in by_input[name]:
                yield matrix, sums.moments(_DAMPING if len(matrix.products) == len(matrix.readers) else _TIED_DAMPING)


def _passes(depths: dict[str, int]) -> list[dict[str, int]]:
    """Splits the tensors into runs whose moments fit in memory together."""
    passes: list[dict[str, int]] = []
    free_bytes = 0
    for name, depth in depths.items():
        if 4 * depth**2 > free_bytes:
            passes.append({})
            free_bytes = _BYTES_IN_A_PASS
        passes[-1][name] = depth
        free_bytes -= 4 * depth**2
    return passes


def _summed(model: ir.Model, depths: dict[str, int], batches: Batches) -> dict[str, _Sums]:
    sums = {name: _Sums(depth) for name, depth in depths.items()}
    with cpu.open_model(expose(model, list(depths))) as run:
        for batch in batches():
            for name, array in run(batch).items():
                if not np.isfinite(array).all():
                    raise InputError(
                        f"'{name}' is not finite on the calibration data.", "check the data and its scaling."
                    )
                if not sums[name].has_enough:
                    sums[name].add(array)
            if all(tensor_sums.has_enough for tensor_sums in sums.values()):
                break
    return sums
