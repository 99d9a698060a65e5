"""Turns text, audio and images into a model's inputs, and its tokens into text.

A processor is a folder of the files that a Hugging Face repository keeps beside its weights. Neither torch nor
transformers is needed to use one.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.data.text_stream import TextStream

if TYPE_CHECKING:
    import numpy as np

    from pipeline.data.audio import AudioWindow, FeatureExtractor
    from pipeline.data.chat_template import ChatTemplate, Message
    from pipeline.data.image_processor import ImageProcessor
    from pipeline.data.tokenizer import TextTokenizer

FILE_NAMES = (
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
    "generation_config.json",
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
    def _special_tokens(self) -> dict[str, str]:
        """Returns the spelling of each special token, by a name such as `eos_token`."""
        entries = {key: entry for key, entry in self._tokenizer_config.items() if key.endswith("_token")}
        tokens = {key: entry.get("content") if isinstance(entry, dict) else entry for key, entry in entries.items()}
        return {key: token for key, token in tokens.items() if isinstance(token, str)}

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
            token = self._special_tokens.get(key)
            if token and (number := self.tokenizer.token_to_id(token)) is not None:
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

    @property
    def has_chat_template(self) -> bool:
        """Tells whether the model was trained on conversations."""
        return bool(self._chat_template_source)

    @functools.cached_property
    def _chat_template_source(self) -> str | None:
        if (path := self.folder / "chat_template.jinja") in self.files:
            return path.read_text(encoding="utf-8-sig", errors="replace")
        source = (self._tokenizer_config | self.config("chat_template.json")).get("chat_template")
        if isinstance(source, list):
            source = {entry.get("name"): entry.get("template") for entry in source}.get("default")
        return source if isinstance(source, str) else None

    @functools.cached_property
    def _chat_template(self) -> ChatTemplate:
        from pipeline.data.chat_template import ChatTemplate

        if not self._chat_template_source:
            raise InputError("the model has no chat template, so it cannot read a conversation.", "give plain text.")
        return ChatTemplate(self._chat_template_source, self._special_tokens)

    def encode_prompt(self, prompt: str | Sequence[Message], *, chat: bool | None = None) -> list[int]:
        """Returns the tokens of a text or of a conversation, none of which is cut off.

        If the model has a chat template, a text is the user's first message, unless `chat` is false.
        """
        if isinstance(prompt, str):
            if not (self.has_chat_template if chat is None else chat):
                return self.tokenizer.token_ids(prompt)
            prompt = [{"role": "user", "content": prompt}]
        return self.tokenizer.token_ids(self._chat_template.render(prompt), add_special_tokens=False)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of some tokens, without the special ones."""
        return self.tokenizer.decode(ids)

    def text_stream(self) -> TextStream:
        """Returns a decoder for tokens that arrive one at a time."""
        return TextStream(self.decode)

    @functools.cached_property
    def _image_config(self) -> dict[str, Any]:
        return self.config("processor_config.json").get("image_processor") or self.config("preprocessor_config.json")

    @property
    def takes_images(self) -> bool:
        """Tells whether the processor describes a model of images."""
        return "size" in self._image_config

    @functools.cached_property
    def _image_processor(self) -> ImageProcessor:
        from pipeline.data.image_processor import ImageProcessor

        if not self.takes_images:
            raise InputError(
                f"the processor in '{self.folder}' gives no image size, so it cannot read images.",
                "set model.processor to the folder or hub name that has the model's preprocessor_config.json.",
            )
        return ImageProcessor.of(self._image_config)

    def encode_image(self, image: Path | np.ndarray) -> np.ndarray:
        """Returns float32 [3, height, width] for a file, or for uint8 pixels as [height, width, 3]."""
        return self._image_processor.encode(image)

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

    def audio_windows(self, audio: Path | np.ndarray, rate: int | None = None) -> Iterator[AudioWindow]:
        """Yields the spectrograms of a whole file or waveform. One that is too long is divided at its pauses."""
        return self.feature_extractor.windows(audio, rate)

    @property
    def features_shape(self) -> tuple[int, ...] | None:
        """Returns the shape of one spectrogram or image, or None if the processor makes neither."""
        if self.takes_audio and (log_mel := self.feature_extractor.log_mel):
            return log_mel.bands, log_mel.seconds * self.feature_extractor.rate // log_mel.hop
        return (3, self._image_processor.height, self._image_processor.width) if self.takes_images else None
