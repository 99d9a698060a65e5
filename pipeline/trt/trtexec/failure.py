"""Finds, among a log's errors, the one that stopped the run. Most of the others only follow from it."""

from __future__ import annotations

import re

from pipeline.trt.trtexec.observed import LoggedFailure

_PARSING = re.compile(r'While parsing node number (\d+)(?: \[(\w+)(?: -> "(.*)")?\])?')
_IN_NODE = re.compile(r"In node (-?\d+) (?:with name: (.*?) and operator: (\w*) )?\(\w*\): (?:[A-Z_]+: )?(.*)")
_PARSER_ERROR = re.compile(r"\[\d{1,2}\] (\S.*)")
_DUMP_FIELD = re.compile(r'(?:\S+:\d+: )?(name|op_type): "(.*)"')
_NO_IMPORTER = re.compile(r"No (?:importer|checker) registered for op: (\w+)")
_LAYER = re.compile(
    r"(?:implementation for node|No supported formats for) (.+?)\.?$|\bI\w+Layer (\S+): |constraints: (\S+): "
    r"|^(\S+): (?:reshaping failed|broadcast|[Ee]lement[Ww]ise|at least)|(\S+) has no runners"
)
# What TensorRT puts round a message: its code, its place in the source and its class.
_WRAPPED = re.compile(r"Error Code \d+: [\w ]+ \((.*?)(?: In \w+ at \S+:\d+.*|\))?$")
_STEP_NAMED = {"parse": "deserializeOnnxModel", "build": "buildSerializedNetwork", "load": "deserializeCudaEngine"}
# With no driver, TensorRT-RTX follows each real error with this one.
_NO_DRIVER = "In catchCudaError"
_CODE = re.compile(r"^(?:Error\[\d+\]: |\d+: |\S+\.[ch]pp:\d+: )+")
# These end a run, and say in which step, but not why.
_ENDINGS = {
    "parse": r"Failed to parse (?:the )?onnx|Parsing model failed",
    "load": r"[Ee]ngine deserialization failed|Deserialize the cuda engine failed",
    "inference": r"Inference set up failed|Error occurred during inference",
    "build": r"Engine could not be created|Building engine failed|Network And Config setup failed",
    "": r"Engine (?:creation|set up) failed|Failed to create engine|Assertion engine(?:Ptr)? != nullptr",
}
# TensorRT goes on after these, or they frame another message.
_IGNORED_ERRORS = re.compile(
    r"Skipping tactic|In function \w+:$|--- End node|getPluginCreator could not find|Cannot find plugin"
)
_MOST_KEPT = 50
_LONGEST_MESSAGE = 400


class FailureFinder:
    """Collects the errors and the parser's refusals of a log, a line at a time."""

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self.refused: dict[str, LoggedFailure] = {}  # by the node's number
        self.errors: list[str] = []
        self.step: str | None = None  # set once the run is known to have failed
        self.named_step = self.number = self.node = self.op = ""
        self.in_dump = False

    def read(self, text: str, is_error: bool) -> None:
        """Takes the next line of the log, without its prefix."""
        if text.startswith("&&&& PASSED"):
            self._start()
        elif text.startswith("&&&& FAILED"):
            self.step = self.step or ""
        elif not self._parser_line(text) and is_error:
            self._error(text)

    def _parser_line(self, text: str) -> bool:
        if match := _PARSING.search(text):
            self.number, self.op = match[1], match[2] or ""
            self.node = f"number {match[1]}" + (f", which makes '{match[3]}'" if match[3] else "")
        elif "--- Begin node" in text or "--- End node" in text:
            self.in_dump = "Begin" in text
        elif self.in_dump and (match := _DUMP_FIELD.fullmatch(text)):
            self.in_dump = match[1] == "name"  # the names after op_type are those of attributes
            self.node = f"'{match[2]}'" if match[1] == "name" and match[2] else self.node
        elif self.in_dump and text.startswith("Node name: "):
            self.node = f"'{text.removeprefix('Node name: ')}'"
        elif match := _IN_NODE.search(text):
            node = f"'{match[2]}'" if match[2] else "" if match[1] == "-1" else f"number {match[1]}"
            self._refuse(match[1], node, match[3] or self.op, match[4])
        elif self.number and (match := _PARSER_ERROR.fullmatch(text)):
            self._refuse(self.number, self.node, self.op, match[1])
        elif match := _NO_IMPORTER.search(text):
            self.op = match[1]
        else:
            return self.in_dump
        return True

    def _refuse(self, number: str, node: str, op: str, message: str) -> None:
        if len(self.refused) < _MOST_KEPT:
            # The parser's own words are often only "Invalid Node"; TensorRT has then just said why.
            cause = self.errors[-1] if self.errors and re.match("Invalid Node|.*nbDims >= 0", message) else message
            self.refused.setdefault(number, LoggedFailure("parse", cause[:_LONGEST_MESSAGE], node, op))

    def _error(self, text: str) -> None:
        step = next((name for name, pattern in _ENDINGS.items() if re.search(pattern, text)), None)
        if step is not None:
            self.step = self.step or step
        elif _NO_DRIVER in text and self.errors:
            return
        elif text and not _IGNORED_ERRORS.search(text) and len(self.errors) < _MOST_KEPT:
            self.named_step = next((name for name, call in _STEP_NAMED.items() if call in text), self.named_step)
            wrapped = _WRAPPED.search(text)
            self.errors.append((wrapped[1] if wrapped else _CODE.sub("", text)).strip()[:_LONGEST_MESSAGE])

    def failures(self, *, built: bool, timed: bool) -> list[LoggedFailure]:
        """Returns every node that the parser refused, or else one error. Errors that the run survived do not count."""
        if self.step is None and (timed or built):
            return []
        if self.number and not self.refused:  # the log was cut before the parser's verdict
            self._refuse(self.number, self.node, self.op, self.errors[-1] if self.errors else "")
        if self.refused:
            return list(self.refused.values())
        if self.step is None and not self.errors:
            return []
        # A tactic that fails logs an error too, so one that names a layer is more likely the cause.
        named = ((error, match) for error in self.errors if (match := _LAYER.search(error)))
        message, match = next(named, (self.errors[-1 if built else 0] if self.errors else "", None))
        node = f"'{next(filter(None, match.groups()))}'" if match else ""
        return [LoggedFailure(self.step or self.named_step or ("inference" if built else "run"), message, node)]
