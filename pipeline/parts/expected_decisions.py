"""Computes how the reference rounds and thresholds, for the checks of a chain whose sizes depend on that."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence

from pipeline.config.settings import Settings
from pipeline.core.record.parts import ChainLayout
from pipeline.graph.execution.synthetic import Arrays
from pipeline.parts.multipart_model import BuiltParts
from pipeline.runtime import chain_steps
from pipeline.verify import verdict


@contextlib.contextmanager
def feeding(
    layout: ChainLayout, parts: BuiltParts, watched: Mapping[str, Sequence[str]], settings: Settings
) -> Iterator[Callable[[Arrays], Arrays]]:
    """Gives a function that adds to a case's feeds what the checked forms of the steps read.

    It runs the steps' own files up to the last decision. They are opened on first use, as a stored check needs none.
    """
    precisions = [built.effective_precision or "fp32" for built in parts.values()]
    tolerance = max(
        (verdict.tolerance_for(settings.verify, precision) for precision in precisions),
        key=lambda limits: limits.rms_error,
    )
    names = [step.part for step in layout.steps]
    needed, lock = names[: max(map(names.index, watched)) + 1], threading.Lock()

    @functools.cache
    def opened(part: str) -> Callable[[Arrays], Arrays]:
        from pipeline.graph import edit
        from pipeline.graph.execution import cpu
        from pipeline.graph.files.normalize import load_normalized

        if part not in watched:
            return stack.enter_context(cpu.open_file(parts[part].part.onnx))
        model = load_normalized(parts[part].part.onnx)
        outputs = dict.fromkeys([*(str(value.name) for value in model.graph.outputs), *watched[part]])
        return stack.enter_context(cpu.open_model(edit.expose(model, list(outputs))))

    def with_more_feeds(feeds: Arrays) -> Arrays:
        from pipeline.graph.partition import near_ties

        tensors, expected = dict(feeds), Arrays()
        with lock:  # the engines are checked on another thread than the graphs
            for step in (step for step in chain_steps.due(layout, tensors) if step.part in needed):
                tensors |= opened(step.part)(tensors)
                expected |= {name: tensors[name] for name in watched.get(step.part, ())}
        return feeds | near_ties.further_feeds(expected, tolerance.max_error, tolerance.rms_error)

    with contextlib.ExitStack() as stack:
        yield with_more_feeds
