"""Reads one sample's outputs in the terms of their task, as plain values."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.signature import processing
from pipeline.deploy.answering import objects, quoting
from pipeline.deploy.answering.deployed_model import DeployedModel
from pipeline.deploy.answering.samples import ArraySample, ImageSample, Sample, TokenizedSample
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics import assign_metrics, entities, spans, transcripts
from pipeline.verify.metrics.base import Metric, OutputSamples
from pipeline.verify.metrics.classes import ClassificationMetric
from pipeline.verify.metrics.detections import DetectionMetric
from pipeline.verify.metrics.output_origins import OutputOrigin
from pipeline.verify.metrics.vocabulary import TaskVocabulary

_MOST_LABELS = 5
_TASKS_OF_A_METRIC = ("classes", "detections")  # their outputs come in many layouts, which verification recognises


@dataclass
class AnswerReader:
    """Turns outputs into answers. An answer has a `task`, the `outputs` that it comes from, and its result."""

    model: DeployedModel
    _metrics: list[Metric] | None = None

    def read(self, sample: Sample, outputs: Arrays) -> list[Values]:
        """Returns an answer for each task, and the shape of each output that has no answer."""
        numbers = {name: array for name, array in outputs.items() if array.dtype.kind not in "OUS"}
        if broken := [name for name, array in numbers.items() if not (array < np.inf).all()]:
            raise InputError(
                f"the engine's output '{broken[0]}' is NaN or infinite for '{sample.name}'.",
                "build it again with this input in verify.data, so that verification finds the cause.",
            )
        if isinstance(sample, ArraySample) and any(array.shape[:1] != (1,) for array in numbers.values()):
            answers = []  # a batch, or outputs with no batch axis
        elif self.model.processing.outputs:
            answers = self._postprocessed(sample, numbers)
        else:
            answers = [*self._of_known_layouts(sample, numbers), *self._of_metrics(sample, numbers)]
        answered = {name for answer in answers for name in answer["outputs"]}
        return answers + [
            _answer(self.model.facts.tasks.get(name, "tensors"), [name], shape=array.shape, dtype=self._dtypes[name])
            for name, array in outputs.items()
            if name not in answered
        ]

    @functools.cached_property
    def _dtypes(self) -> dict[str, str]:
        return {tensor.name: tensor.dtype for tensor in self.model.outputs}

    @functools.cached_property
    def _vocabulary(self) -> TaskVocabulary:
        assert self.model.facts.processor
        return TaskVocabulary.load(self.model.facts.processor.folder)

    def _postprocessed(self, sample: Sample, outputs: Arrays) -> list[Values]:
        names = [name for name in self.model.processing.outputs if name != processing.PROTOTYPES]
        if self.model.processing.ranking:
            labels = self._labels(outputs[processing.LABELS][0], outputs[processing.SCORES][0])
            return [_answer("classes", names, labels=labels)]
        if self.model.processing.detector and isinstance(sample, ImageSample):
            limited = int(outputs[processing.LIMITED][0]) if processing.LIMITED in outputs else 0
            listed = objects.from_suppression(outputs, sample, self.model)
            return [_answer("detections", names, objects=listed, limited=processing.describe_limits(limited) or None)]
        return self._of_known_layouts(sample, outputs)

    def _of_known_layouts(self, sample: Sample, outputs: Arrays) -> list[Values]:
        answers = []
        for name, array in outputs.items():
            task = self.model.facts.tasks.get(name)
            if task == "embeddings" and array.size == max(array.shape):
                answers.append(_answer(task, [name], embedding=array.ravel().tolist()))
            elif task == "rankings" and array.size <= 2:  # of two scores, the second is for "relevant"
                answers.append(_answer(task, [name], score=float(np.diff(array.ravel(), prepend=0)[-1])))
            elif task == "entities" and isinstance(sample, TokenizedSample) and self.model.facts.class_names:
                answers.append(_answer(task, [name], entities=self._entities(sample, array[0])))
            elif task == "transcripts" and self.model.facts.processor and self._vocabulary.tokens:
                answers.append(_answer(task, [name], transcript=transcripts.ctc_text(array[0], self._vocabulary)))
        names = self._span_outputs(outputs)
        if len(names) == 2 and isinstance(sample, TokenizedSample):
            answers.append(_answer("spans", names, answer=self._span(sample, *(outputs[name] for name in names))))
        return answers

    def _span_outputs(self, outputs: Arrays) -> list[str]:
        """Returns the outputs that score the start of an answer and its end, in that order."""
        names = [name for name in outputs if self.model.facts.tasks.get(name) == "spans"]
        return sorted(names, key=lambda name: "end" in name.lower())

    def _of_metrics(self, sample: Sample, outputs: Arrays) -> list[Values]:
        if self._metrics is None:
            self._metrics = self._recognise(sample, outputs)
        answers = []
        for metric in self._metrics:
            if isinstance(metric, ClassificationMetric) and metric.task == "classes":
                answers.append(_answer(metric.task, metric.outputs, labels=self._classes(metric, outputs)))
            elif isinstance(metric, DetectionMetric) and isinstance(sample, ImageSample):
                if not objects.has_angles(metric.head, outputs):
                    listed = objects.from_head(metric.head, outputs, sample, self.model)
                    answers.append(_answer(metric.task, metric.outputs, objects=listed, limited=None))
            elif metric.task == "embeddings" and (array := outputs[metric.outputs[0]]).size == max(array.shape):
                answers.append(_answer(metric.task, metric.outputs, embedding=array.ravel().tolist()))
        return answers

    def _recognise(self, sample: Sample, outputs: Arrays) -> list[Metric]:
        """Finds the layout of classes and detections, and the task of any output that the run did not verify."""
        facts = self.model.facts
        origins = msgspec.convert(facts.output_origins, dict[str, OutputOrigin])
        open_outputs = [
            OutputSamples(name, [array], origins.get(name, OutputOrigin()))
            for name, array in outputs.items()
            if name not in facts.tasks or facts.tasks[name] in _TASKS_OF_A_METRIC
        ]
        declared: str | Mapping[str, str] = {
            name: task for name, task in facts.tasks.items() if task in _TASKS_OF_A_METRIC and name in outputs
        }
        if not facts.tasks and self.model.settings.get("verify.task") in _TASKS_OF_A_METRIC:
            declared = self.model.settings["verify.task"]
        return assign_metrics(open_outputs, sample.feeds, declared)

    def _classes(self, metric: ClassificationMetric, outputs: Arrays) -> list[Values]:
        if metric.scores is None:
            return self._labels(metric.predictions(outputs), None)
        if metric.ranked and metric.labels:
            return self._labels(outputs[metric.labels].ravel(), outputs[metric.scores].ravel())
        scores = outputs[metric.scores].ravel().astype(np.float64)
        processor = self.model.facts.processor
        problem = processor.config("config.json").get("problem_type") if processor else None
        if not metric.probabilities and problem != "regression":
            if len(scores) == 1 or problem == "multi_label_classification":
                scores = (1 + np.tanh(scores / 2)) / 2
            else:
                scores = _softmax(scores)
        best = np.argsort(-scores, kind="stable")[:_MOST_LABELS]
        return self._labels(best, scores[best])

    def _labels(self, indices: np.ndarray, scores: np.ndarray | None) -> list[Values]:
        listed = [None] * len(indices) if scores is None else scores.tolist()
        return [
            {"label": self.model.class_name(index), "index": index, "score": score}
            for index, score in zip(indices.astype(int).tolist(), listed, strict=True)
        ]

    def _span(self, sample: TokenizedSample, start_logits: np.ndarray, end_logits: np.ndarray) -> Values:
        length = len(sample.ids)
        feeds = {name: array[:, :length] for name, array in sample.feeds.items()}
        (allowed,) = spans.answer_positions(feeds, (1, length), self._vocabulary.separator)
        if not allowed.any():
            raise InputError(f"the passage for '{sample.name}' gives no tokens.", "give a passage with words in it.")
        starts, ends = (logits.ravel()[:length] for logits in (start_logits, end_logits))
        span, offset = spans.best_span(starts, ends, allowed), int(allowed.argmax())
        passage = sample.pair or ""
        quoted = quoting.quote(passage, sample.tokenizer, sample.ids[offset:], span.start - offset, span.end - offset)
        start_chances, end_chances = (_softmax(np.where(allowed, logits, -np.inf)) for logits in (starts, ends))
        return quoted | {"score": float(start_chances[span.start] * end_chances[span.end])}

    def _entities(self, sample: TokenizedSample, logits: np.ndarray) -> list[Values]:
        """Lists the entities. A word has the tag of its first token, as taggers are trained."""
        words = quoting.words(sample.tokenizer, sample.ids)
        chances = _softmax(logits[[first for first, _ in words]])
        tags = [self.model.class_name(index) for index in chances.argmax(axis=1).tolist()]
        text = sample.name if sample.pair is None else f"{sample.name} {sample.pair}"
        return [
            {"label": entity.kind}
            | quoting.quote(text, sample.tokenizer, sample.ids, words[entity.start][0], words[entity.end][1])
            | {"score": float(chances[entity.start : entity.end + 1].max(axis=1).mean())}
            for entity in entities.decode_entities(tags)
        ]


def add_ranks(results: Sequence[Values]) -> None:
    """Gives each score of a ranking its place among those for the same query, from 1 for the best."""
    by_query: dict[tuple[str, ...], list[Values]] = {}
    for result in results:
        for answer in result["answers"]:
            if answer["task"] == "rankings" and "score" in answer:
                by_query.setdefault((result["input"], *answer["outputs"]), []).append(answer)
    for rivals in by_query.values():
        for rank, answer in enumerate(sorted(rivals, key=lambda rival: -rival["score"]), 1):
            answer["rank"] = rank


def _answer(task: str, outputs: Sequence[str], **result: object) -> Values:
    return {"task": task, "outputs": list(outputs), **result}


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)
