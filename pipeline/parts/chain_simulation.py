"""Runs a chain on the CPU, with each engine's prepared graph and its rounding in place of the engine."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from pipeline.build.prepared_graph import PreparedGraph
from pipeline.core import files
from pipeline.core.record.parts import ChainLayout
from pipeline.core.signature import shapes
from pipeline.graph.execution import synthetic
from pipeline.graph.execution.synthetic import Arrays
from pipeline.job_context import JobContext
from pipeline.runtime import chain_steps
from pipeline.sources.source_model import OnnxFile
from pipeline.verify import verdict
from pipeline.verify.verdict_rules import ByProfile


@dataclass(frozen=True)
class SimulatedChain:
    """Holds the graphs of a chain, by part. An engine that also has a plain graph leaves other shapes to that."""

    layout: ChainLayout
    prepared: Mapping[str, PreparedGraph]
    plain: Mapping[str, OnnxFile]
    with_more_feeds: Callable[[Arrays], Arrays]

    @property
    def digest(self) -> str:
        """Returns a digest of all that decides the outputs."""
        engines = {name: [graph.digest, graph.source.profiles] for name, graph in self.prepared.items()}
        return files.fingerprint([self.layout, engines, {name: file.digest for name, file in self.plain.items()}])

    def without_rounding_in(self, part: str) -> SimulatedChain:
        """Returns the chain with one engine's source file in its place."""
        prepared = {name: graph for name, graph in self.prepared.items() if name != part}
        return dataclasses.replace(self, prepared=prepared, plain={**self.plain, part: self.prepared[part].source.file})

    @contextlib.contextmanager
    def open(self, context: JobContext) -> Iterator[Callable[[Arrays], ByProfile]]:
        """Yields a function that runs one case, as if the chain were an engine of one profile."""
        from pipeline.graph.execution import cpu
        from pipeline.graph.files.normalize import load_normalized

        with contextlib.ExitStack() as stack:
            plain = {name: stack.enter_context(cpu.open_file(file.path)) for name, file in self.plain.items()}
            rounded = {
                name: stack.enter_context(verdict.simulated(load_normalized(graph.readable(context))))
                for name, graph in self.prepared.items()
            }

            def run(feeds: Arrays) -> ByProfile:
                tensors = self.with_more_feeds(feeds)
                for part in (step.part for step in chain_steps.due(self.layout, tensors)):
                    tensors |= rounded[part](tensors)[0] if self._is_for_engine(part, tensors) else plain[part](tensors)
                return {0: {name: tensors[name] for name in self.layout.outputs}}

            yield run

    def _is_for_engine(self, part: str, tensors: Arrays) -> bool:
        if part not in self.prepared or part not in self.plain:
            return part in self.prepared
        source = self.prepared[part].source
        point = synthetic.shapes_of(source.info.inputs, tensors)
        return any(shapes.holds(profile, point) for profile in source.profiles)
