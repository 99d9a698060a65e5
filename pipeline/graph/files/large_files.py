"""Reads and writes an ONNX file that holds its own weights, one tensor at a time.

Protobuf handles only whole messages: it needs twice a file's size to read it and three times to write it. So it is
given the model with the main graph's weights cut out, and their bytes go to and from the file directly. What is
written is byte for byte what protobuf would write, since stored engines are keyed by it.
"""

from __future__ import annotations

import copy
import functools
import mmap
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.graph.edit import SMALL_BYTES
from pipeline.graph.files import tensors

Piece = bytes | ir.TensorProtocol
_TO_WEIGHTS = (7, 5, 9)  # the field numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type; 0 is a varint, and 2 has its length in front


def read(path: Path) -> ir.Model:
    """Reads a model, and leaves its large weights in the file.

    Large weights are read from the file each time that they are used. A damaged file raises ValueError.
    """
    spans: list[slice] = []

    def cut(span: slice) -> bytes:
        spans.append(span)
        return b""

    stamp = _stamp(path)
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        pieces = _rebuilt(data, slice(0, len(data)), _TO_WEIGHTS, cut)
        proto = onnx.ModelProto.FromString(b"".join(piece for piece in pieces if isinstance(piece, bytes)))
        large = []
        for tensor_proto, span in zip(_raw(proto), spans, strict=True):
            if span.stop - span.start > SMALL_BYTES and tensor_proto.data_location != tensor_proto.EXTERNAL:
                large.append((tensor_proto, span))
            else:
                tensor_proto.raw_data = data[span]
    model = tensors.deserialize(proto, path.parent)
    for tensor_proto, span in large:
        value = model.graph.initializers[tensor_proto.name]
        assert value.const_value is not None
        value.const_value = _lazy(value.const_value, functools.partial(_fetch, path, stamp, span, tensor_proto))
        value.const_value.meta["names_its_location"] = tensor_proto.HasField("data_location")
    return model


def write(model: ir.Model, path: Path) -> None:
    """Writes a model as one file, with one large tensor in memory at a time."""
    hollow, large = model.clone(), {}
    for name, value in hollow.graph.initializers.items():
        tensor = value.const_value
        is_packed = isinstance(tensor, ir.TensorProtoTensor | ir.StringTensor)
        if tensor is not None and not is_packed and tensor.nbytes > SMALL_BYTES:
            large[name], value.const_value = tensor, _lazy(tensor, lambda: ir.tensor(np.empty(0)))
    proto = ir.serde.serialize_model(ir.external_data.load_to_model(hollow))
    for tensor_proto in _raw(proto):
        if tensor_proto.name in large and large[tensor_proto.name].meta.get("names_its_location"):
            tensor_proto.data_location = tensor_proto.DEFAULT
    data, names = proto.SerializeToString(), (tensor_proto.name for tensor_proto in _raw(proto))
    pieces = _rebuilt(data, slice(0, len(data)), _TO_WEIGHTS, lambda span: large.get(next(names), data[span]))
    with files.replacing(path) as temporary, temporary.open("wb") as file:  # the weights may come from `path` itself
        for piece in pieces:
            file.write(piece if isinstance(piece, bytes) else piece.tobytes())


def map_only_while_used(model: ir.Model) -> None:
    """Replaces external weights by ones that are mapped on each use, or if they are small, read now.

    onnx-ir keeps an external tensor mapped once it was read, so all the weights would stay in memory. It also closes
    that map when it saves a model, which fails while any pass still holds an array from it.
    """
    for value in model.graph.initializers.values():
        if not isinstance(tensor := value.const_value, ir.ExternalTensor):
            continue
        if tensor.nbytes > SMALL_BYTES:
            tensor.release()
            value.const_value = _lazy(tensor, functools.partial(copy.copy, tensor))
        else:
            (value.const_value,) = ir.external_data.convert_tensors_from_external([tensor])


def _raw(proto: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [tensor for tensor in proto.graph.initializer if tensor.HasField("raw_data")]


def _lazy(like: ir.TensorProtocol, make: Callable[[], ir.TensorProtocol]) -> ir.TensorProtocol:
    shape, notes = ir.Shape(like.shape.numpy()), dict(like.metadata_props)
    return ir.LazyTensor(make, like.dtype, shape, name=like.name, doc_string=like.doc_string, metadata_props=notes)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _fetch(path: Path, stamp: tuple[int, int], span: slice, tensor_proto: onnx.TensorProto) -> ir.TensorProtocol:
    if not path.exists() or _stamp(path) != stamp:
        raise InputError(f"'{path}' changed while it was in use.", "run again once it is no longer being written.")
    dtype = ir.DataType(tensor_proto.data_type)
    data = np.fromfile(path, np.uint8, span.stop - span.start, offset=span.start)
    if dtype.bitwidth < 8:
        return ir.PackedTensor(data, dtype, shape=ir.Shape(tensor_proto.dims))
    return ir.Tensor(data.view(dtype.numpy()).reshape(tensor_proto.dims), dtype)


def _rebuilt(
    data: bytes | mmap.mmap, message: slice, route: Sequence[int], replace: Callable[[slice], Piece]
) -> list[Piece]:
    """Returns a message in pieces, with each field at the route's end replaced and the lengths corrected."""
    if not route:
        return [replace(message)]
    pieces: list[Piece] = []
    copied = at = message.start
    while at < message.stop:
        tag, after_tag = _read_varint(data, at)
        if tag & 7 in _FIXED_BYTES:
            at = after_tag + _FIXED_BYTES[tag & 7]
            continue
        number, start = _read_varint(data, after_tag)
        at = start + number if tag & 7 == 2 else start
        if tag == route[0] << 3 | 2 and at <= message.stop:
            inner = _rebuilt(data, slice(start, at), route[1:], replace)
            size = sum(len(piece) if isinstance(piece, bytes) else piece.nbytes for piece in inner)
            pieces += [data[copied:after_tag], _varint(size), *inner]
            copied = at
        elif tag < 8 or tag & 7 not in (0, 2):
            raise ValueError("not a protobuf field")
    if at > message.stop:
        raise ValueError("a field runs past the end of its message")
    return [*pieces, data[copied:at]]


def _read_varint(data: bytes | mmap.mmap, start: int) -> tuple[int, int]:
    number = 0
    for index, byte in enumerate(data[start : start + 10]):
        number |= (byte & 127) << 7 * index
        if byte < 128:
            return number, start + index + 1
    raise ValueError("a number does not end")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
