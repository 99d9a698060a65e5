"""Describes what each of an engine's outputs holds, in words for whoever deploys it."""

from __future__ import annotations

from pipeline.record.run import Record

_BY_TASK = {
    "classes": "a score for each class; the largest names the answer",
    "tokens": "a score for each token of the vocabulary, at each position; the largest names the answer",
    "detections": "a detector's boxes and scores, as the source model gives them",
    "masks": "a segmentation, with values for each pixel",
    "images": "images",
    "embeddings": "vectors, to be compared by cosine similarity",
}


def describe_outputs(record: Record) -> dict[str, str]:
    """Describes each of the engine's outputs, by its name."""
    parsed, built, verified = record.parse.facts, record.build.facts, record.verify.facts
    assert parsed and built
    tasks = {row.name: row.task for row in (*verified.graph.outputs, *verified.engine.outputs)} if verified else {}
    declared = (record.config.get("verify") or {}).get("task") not in (None, "auto")

    def words(name: str) -> str:
        if (task := tasks.get(name)) not in _BY_TASK:
            return (
                f"an input of {parsed.remainder}, the rest of the model"
                if parsed.remainder
                else "as in the source model"
            )
        return f"{task}: {_BY_TASK[str(task)]}" + ("" if declared else " (inferred from its shape and values)")

    postprocessed = parsed.framing.meaning() if parsed.framing else {}
    return {
        tensor.name: postprocessed.get(tensor.name) or words(tensor.name) for tensor in built.outputs or parsed.outputs
    }
