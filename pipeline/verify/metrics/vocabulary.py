"""Reads what a model's class and token numbers stand for, from the JSON files of its processor."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.core.errors import InputError
from pipeline.data.processor import Processor


@dataclass(frozen=True)
class TaskVocabulary:
    """Holds the names and special tokens that turn scores into answers. What a processor does not say is empty."""

    class_names: Mapping[int, str] = field(default_factory=dict)
    tokens: Mapping[int, str] = field(default_factory=dict)
    blank: int | None = None  # CTC models use their padding token for it
    word_delimiter: str = "|"
    lower_case: bool = False
    separator: int | None = None  # the token that ends each text of a pair
    start: int | None = None  # the token that comes before the first text

    @staticmethod
    def load(folder: Path | None) -> TaskVocabulary:
        """Returns the vocabulary of the processor in this folder, or an empty one if there is no processor."""
        if folder is None:
            return TaskVocabulary()
        processor = Processor.load(folder)
        config = processor.config("config.json")
        settings = processor.config("special_tokens_map.json") | processor.config("tokenizer_config.json")
        try:
            numbers = _token_numbers(processor, settings)
            return TaskVocabulary(
                class_names=processor.class_names,
                tokens={number: token for token, number in numbers.items()},
                blank=_special_number(numbers, settings.get("pad_token"), default=config.get("pad_token_id")),
                word_delimiter=_content(settings.get("word_delimiter_token")) or "|",
                lower_case=bool(settings.get("do_lower_case")),
                separator=_special_number(numbers, settings.get("sep_token"), "[SEP]", "</s>"),
                start=_special_number(numbers, settings.get("cls_token"), "[CLS]", "<s>"),
            )
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f"the class names or the vocabulary of the processor in '{folder}' cannot be read: {error}.",
                "set model.processor to a folder that `save_pretrained` wrote.",
            ) from error


def _token_numbers(processor: Processor, settings: Mapping[str, Any]) -> dict[str, int]:
    tokenizer = processor.config("tokenizer.json")
    table = tokenizer.get("model", {}).get("vocab") or processor.config("vocab.json")
    if isinstance(table, list):  # a Unigram model lists each token with its score
        table = {entry[0]: number for number, entry in enumerate(table)}
    if isinstance(table.get(settings.get("target_lang", "")), dict):  # a multilingual model has one for each language
        table = table[settings["target_lang"]]
    added = {token["content"]: token["id"] for token in tokenizer.get("added_tokens", ())}
    declared = {token["content"]: number for number, token in settings.get("added_tokens_decoder", {}).items()}
    return {token: int(number) for token, number in (declared | table | added).items()}


def _content(token: str | Mapping[str, str] | None) -> str | None:
    return token["content"] if isinstance(token, Mapping) else token


def _special_number(numbers: Mapping[str, int], declared: Any, *usual: str, default: int | None = None) -> int | None:
    return next((numbers[token] for token in (_content(declared), *usual) if token and token in numbers), default)
