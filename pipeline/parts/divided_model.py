"""Makes a chain of a stored division, and checks it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from pipeline.cache import keys
from pipeline.core.record.parts import PartsLayout
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.verify import VerifyFacts
from pipeline.job_context import JobContext
from pipeline.parts import cpu_parts
from pipeline.parts.chain_model import ChainModel
from pipeline.parts.check_variants import CheckVariants
from pipeline.parts.division import CHECKED_GRAPH, GRAPH, Division, DivisionSpec
from pipeline.parts.multipart_model import BuiltParts, Part


@dataclass(frozen=True)
class DividedModel(ChainModel):
    """Is a chain in which a file was divided. In its checks, near ties fall as they do in the reference."""

    watched: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by step, as in `StepFacts`
    refused: dict[str, tuple[str, ...]] = field(default_factory=dict)  # as in `ChainLayout`

    @property
    def layout(self) -> PartsLayout:
        """Returns how `open_engine` is to run the parts together, with what it takes to divide the model again."""
        return PartsLayout(chain=replace(self.chain, refused=self.refused, has_near_ties=bool(self.watched)))

    def verify(self, parts: BuiltParts, context: JobContext) -> StageResult[VerifyFacts]:
        """Checks the prepared graphs together, and the engines together where they can run."""
        compared = replace(self.chain, outputs=self.whole.samples.source.outputs or self.chain.outputs)
        checked = dataclasses.replace(self, chain=compared)
        # Labels score the answers as they are deployed.
        if not self.watched or self.settings.verify.labels:
            return ChainModel.verify(checked, parts, context)
        from pipeline.parts import expected_decisions  # loads numpy

        paths = {name: parts[name].part.onnx.with_name(CHECKED_GRAPH.format(name)) for name in self.watched}
        graphs = {name: cpu_parts.read(path, context).file for name, path in paths.items()}
        with expected_decisions.feeding(self.chain, parts, self.watched, self.settings) as with_more_feeds:
            checked = dataclasses.replace(checked, variants=CheckVariants(graphs, with_more_feeds))
            return ChainModel.verify(checked, parts, context)


def get_or_create(spec: DivisionSpec, context: JobContext) -> tuple[Division, list[Part]]:
    """Returns a division and its parts, from the store or by dividing the model."""

    def make(folder: Path) -> Division:
        from pipeline.parts import dividing

        return dividing.divide(spec, folder, context)

    stored = keys.get_or_create(context.store, "divisions", spec, Division, make)
    division, runtimes = stored.value, {step.part: step.runtime for step in stored.value.layout.steps}
    return division, [
        Part(
            name,
            stored.entry.folder / GRAPH.format(name),
            runtime=runtime,
            profiles=division.steps[name].profiles,
            multiply_adds=division.steps[name].multiply_adds,
        )
        for name, runtime in runtimes.items()
    ]
