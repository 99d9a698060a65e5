"""Works around a fault of TensorRT-RTX, which cannot build a Scan whose body casts a scanned slice directly."""

from __future__ import annotations

import onnx_ir as ir

from pipeline.graph.edit import Editor, all_nodes, attribute, floats


def add_identity_after_slices(model: ir.Model) -> None:
    """Puts an Identity behind each slice, in the bodies that cast anything."""
    scans = [node for node in all_nodes(model.graph) if node.op_type == "Scan"]
    if not scans:
        return
    editor = Editor(model)
    for scan in scans:
        body = attribute(scan, "body")
        if any(node.op_type == "Cast" for node in all_nodes(body)):
            for value in floats(list(body.inputs)[-attribute(scan, "num_scan_inputs") :]):
                shielded = editor.add("Identity", [value], value)
                editor.replace(value, shielded, keep=shielded.producer())
