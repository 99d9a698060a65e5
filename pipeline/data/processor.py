"""Turns text and audio into a model's inputs, as its tokenizer or feature extractor describes.

A processor is a folder of the files that a Hugging Face repository keeps beside its weights. Neither torch nor
transformers is needed to use one.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core import files
from pipeline.core.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from pipeline.data.audio import FeatureExtractor
    from pipeline.data.tokenizer import TextTokenizer

FILE_NAMES = (
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
_NO_LIMIT = 10**9  # transformers writes 1e30 where a tokenizer has no longest length


@dataclass(frozen=True)
class Processor:
    """Holds a model's tokenizer or feature extractor, named by the content of its files."""

    digest: str
    folder: Path = field(compare=False)
    files: tuple[Path, ...] = field(compare=False)

    @staticmethod
    def load(folder: Path) -> Processor:
        """Lists and fingerprints the processor's files in a folder, which may hold other files too."""
        paths = tuple(folder / name for name in FILE_NAMES if (folder / name).is_file())
        if not paths:
            raise InputError(
                f"'{folder}' holds no processor: it has no tokenizer.json, preprocessor_config.json or config.json.",
                "set model.processor to the folder that save_pretrained wrote, or to hf://owner/repo.",
            )
        return Processor(files.fingerprint({path.name: files.sha256_of(path) for path in paths}), folder, paths)

    def config(self, name: str) -> dict[str, Any]:
        """Reads one of the processor's JSON files. A file that it lacks is empty."""
        if (path := self.folder / name) not in self.files:
            return {}
        if not isinstance(content := files.read_json(path), dict):
            raise InputError(f"'{path}' does not hold a JSON object.", "copy or make the file again.")
        return content

    @functools.cached_property
    def class_names(self) -> dict[int, str]:
        """Returns the name of each class by its number, which is empty if config.json names none."""
        names = self.config("config.json").get("id2label") or {}
        return dict(sorted((int(number), str(name)) for number, name in names.items()))

    @functools.cached_property
    def architecture(self) -> str | None:
        """Returns the name of the model's class, such as BertForTokenClassification."""
        return next(iter(self.config("config.json").get("architectures") or ()), None)

    @property
    def has_tokenizer(self) -> bool:
        """Tells whether the processor can encode text."""
        return self.folder / "tokenizer.json" in self.files

    @functools.cached_property
    def tokenizer(self) -> TextTokenizer:
        """Returns the tokenizer, or raises InputError if the processor has none."""
        from pipeline.data.tokenizer import TextTokenizer

        if not self.has_tokenizer:
            raise InputError(
                f"the processor in '{self.folder}' has no tokenizer.json, so it cannot read text.",
                "set model.processor to a folder that has one. transformers writes it with "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER).",
            )
        return TextTokenizer(self.folder / "tokenizer.json", self._tokenizer_config.get("truncation_side", "right"))

    @functools.cached_property
    def _tokenizer_config(self) -> dict[str, Any]:
        return self.config("special_tokens_map.json") | self.config("tokenizer_config.json")

    @functools.cached_property
    def _sentence_config(self) -> dict[str, Any]:
        return self.config("sentence_bert_config.json")

    @functools.cached_property
    def max_tokens(self) -> int | None:
        """Returns the length at which the model's own library truncates text, if there is one."""
        limits = self._sentence_config.get("max_seq_length"), self._tokenizer_config.get("model_max_length")
        return next((int(limit) for limit in limits if isinstance(limit, int | float) and 0 < limit < _NO_LIMIT), None)

    @functools.cached_property
    def pad_token_id(self) -> int:
        """Returns the token that fills a short sequence. Models without one use their end token, under the mask."""
        for key in ("pad_token", "eos_token"):
            token = self._tokenizer_config.get(key)
            token = token.get("content") if isinstance(token, dict) else token
            if isinstance(token, str) and (number := self.tokenizer.token_to_id(token)) is not None:
                return number
        return int(self.config("config.json").get("pad_token_id") or 0)

    def token_limit(self, max_length: int | None) -> int | None:
        """Returns the smaller of `max_length` and the model's own limit."""
        return min(filter(None, (max_length, self.max_tokens)), default=None)

    def encode_text(self, text: str, pair: str | None = None, max_length: int | None = None) -> dict[str, np.ndarray]:
        """Returns `input_ids`, `attention_mask` and `token_type_ids` as a batch of one, with no padding.

        The text is truncated to `max_length` tokens, and to the model's own limit.
        """
        return self.tokenize(text, pair, max_length)[0]

    def tokenize(self, text: str, pair: str | None, max_length: int | None) -> tuple[dict[str, np.ndarray], bool]:
        """Returns what `encode_text` does, and whether the text was truncated."""
        if self._sentence_config.get("do_lower_case"):
            text, pair = text.lower(), pair and pair.lower()
        arrays, limit = self.tokenizer.encode(text, pair), self.token_limit(max_length)
        if limit is None or arrays["input_ids"].shape[1] <= limit:
            return arrays, False
        return self.tokenizer.encode(text, pair, limit), True

    @functools.cached_property
    def _audio_config(self) -> dict[str, Any]:
        nested = self.config("processor_config.json")
        return (
            nested.get("feature_extractor") or nested.get("audio_processor") or self.config("preprocessor_config.json")
        )

    @property
    def takes_audio(self) -> bool:
        """Tells whether the processor describes a model of audio."""
        return "sampling_rate" in self._audio_config

    @functools.cached_property
    def feature_extractor(self) -> FeatureExtractor:
        """Returns the feature extractor for audio, or raises InputError if the processor has none."""
        from pipeline.data.audio import FeatureExtractor

        if not self.takes_audio:
            raise InputError(
                f"the processor in '{self.folder}' gives no sampling_rate, so it cannot read audio.",
                "set model.processor to the folder or hub name that has the model's preprocessor_config.json.",
            )
        return FeatureExtractor.of(self._audio_config)

    def encode_audio(self, path: Path, max_length: int | None = None) -> dict[str, np.ndarray]:
        """Returns `input_values` or `input_features`, and `attention_mask`, as a batch of one.

        A waveform is truncated to `max_length` samples.
        """
        return self.feature_extractor.encode(path, max_length)[0]
