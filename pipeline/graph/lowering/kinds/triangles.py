"""Replaces Trilu by a comparison of row and column numbers, and a Where."""

from __future__ import annotations

from pipeline.graph.edit import DT
from pipeline.graph.lowering.rule import Kind
from pipeline.graph.lowering.site import Results, Site


def _triangle(site: Site) -> Results:
    op, x = site.op, site.input(0)
    rows, columns = op.Unsqueeze(site.count(x, -2), axes=[1]), site.count(x, -1)
    diagonal = op.Add(rows, offset) if (offset := site.optional(1)) else rows
    kept = op.GreaterOrEqual(columns, diagonal) if site.attribute("upper", 1) else op.LessOrEqual(columns, diagonal)
    return op.And(kept, x) if site.dtype(x) == DT.BOOL else op.Where(kept, x, 0)


KIND = Kind("triangles", "a Where on the numbers of its rows and columns", {"Trilu": _triangle})
