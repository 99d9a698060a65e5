"""Generates tokens with the engines in this folder, with TensorRT, cuda-bindings and numpy alone.

    python infer.py [inputs.npz] [outputs.npz]

inputs.npz holds one prompt: its `input_ids`, or the encoder's arrays such as `input_features`, and optionally
`max_new_tokens` and, after an encoder, `decoder_input_ids`. The new ids are printed, and saved as `tokens`. With no
inputs it starts from ones. The tokenizer or feature extractor is in processor/. From Python,
`Generator().generate(inputs)` yields the ids as they come.

It always takes the best token, and the cache stays on the GPU. `pipeline.open_engine` also reads text, audio and
images, samples, runs batches, and is faster.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.deploy.infer import FOLDER, Engine, run_command


class Generator:
    """Generates for one prompt at a time, from one thread."""

    def __init__(self, folder: Path = FOLDER, device: int = 0) -> None:
        manifest = json.loads((folder / "export.json").read_bytes())
        self.layout, self.rules = manifest["parts_layout"]["generation"], manifest["greedy"]
        self.encoder = Engine(folder, device, "encoder") if "encoder" in manifest["parts"] else None
        self.decoder = Engine(folder, device, "decoder")
        if self.rules["not_applied"]:
            warnings.warn(f"this script does not apply the model's {self.rules['not_applied']}.", stacklevel=2)

    def generate(self, inputs: dict[str, Any], max_new_tokens: int | None = None) -> Iterator[int]:
        """Yields new token ids up to an end token, `max_new_tokens` or the end of the cache."""
        layout, rules = self.layout, self.rules
        prompt, changed = self._start(inputs)
        if not 0 < len(prompt) < layout["max_length"]:
            raise ValueError(f"the prompt has {len(prompt)} tokens, and the cache holds {layout['max_length']}.")
        for cache in layout["caches"]:  # each output shares the memory of its input, so this is the only copy
            changed[cache["input"]] = np.zeros((1, cache["heads"], layout["max_length"], cache["width"]), np.float16)
        allowed = dict(enumerate(prompt)) | {place: [token] for place, token in rules["forced"] if place >= len(prompt)}
        first_free = min(set(range(len(allowed) + 1)) - allowed.keys())
        token = prompt[0][0]
        for place in range(1, layout["max_length"]):  # of the token that this step chooses
            banned = rules["suppressed"] + (rules["suppressed_first"] if place == first_free else [])
            changed |= {"input_ids": [[token]], "position": [place - 1], "last_index": [0]}
            changed["suppressed"] = ~self._mask(allowed[place]) if place in allowed else self._mask(banned)
            token, changed = int(self.decoder.run(changed, ["next_token"])["next_token"][0]), {}
            if len(allowed.get(place, ())) == 1:
                token = allowed[place][0]
            if place >= len(prompt):
                yield token
                if token in rules["end"] or place + 1 - len(prompt) == max_new_tokens:
                    return
        warnings.warn(f"the cache is full, at {layout['max_length']} tokens.", RuntimeWarning, stacklevel=2)

    def _mask(self, tokens: list[int]) -> np.ndarray:
        mask = np.zeros((1, self.layout["vocabulary_size"]), bool)
        mask[0, [token for token in tokens if token < mask.shape[1]]] = True
        return mask

    def _start(self, inputs: dict[str, Any]) -> tuple[list[list[int]], dict[str, Any]]:
        """Returns the tokens that may stand at each place of the decoder's prompt, and the encoder's outputs."""
        inputs = dict(inputs)
        start = [[token] for token in np.ravel(inputs.pop("decoder_input_ids", [])).tolist()] or self.rules["start"]
        if self.encoder and not start:
            raise ValueError("the export does not know the decoder's start token, so give it as decoder_input_ids.")
        reads_text = self.encoder is None or "input_ids" in self.encoder.inputs
        if reads_text and (set(inputs) != {"input_ids"} or np.shape(inputs["input_ids"])[:-1] not in ((), (1,))):
            raise ValueError("the model takes the input_ids of one prompt, with no padding.")
        ids = np.reshape(inputs["input_ids"], (1, -1)) if reads_text else np.zeros((1, 0), int)
        if self.encoder is None:
            if ids.dtype.kind not in "iu" or ((ids < 0) | (ids >= self.layout["vocabulary_size"])).any():
                raise ValueError(f"token ids are whole numbers under {self.layout['vocabulary_size']}.")
            return [[token] for token in ids[0].tolist()], {}
        if reads_text:
            lengths = self.layout["encoder_lengths"]
            length = next((length for length in lengths if length >= ids.size > 0), None)
            if length is None:
                raise ValueError(f"the prompt has {ids.size} tokens, and the encoder reads 1 to {lengths[-1]}.")
            text = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
            inputs = {name: np.pad(text[name], [(0, 0), (0, length - ids.size)]) for name in self.encoder.inputs}
        encoded = self.encoder(inputs)
        if any(len(array) != 1 for array in encoded.values()):
            raise ValueError("the model takes one prompt, so the first size of each input must be 1.")
        return start, {name: encoded[name] for name in self.layout["encoder_outputs"]}

    def __call__(self, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
        prompt = {name: value for name, value in inputs.items() if name != "max_new_tokens"}
        tokens = list(self.generate(prompt, int(inputs.get("max_new_tokens", 0)) or None))
        return {"tokens": np.array(tokens, np.int64)}

    def ones(self) -> dict[str, Any]:
        """Returns a prompt of ones, and a small limit."""
        if self.encoder and "input_ids" not in self.encoder.inputs:
            return self.encoder.ones() | {"max_new_tokens": 8}
        return {"input_ids": [1], "max_new_tokens": 8}


if __name__ == "__main__":
    run_command(Generator, shows_values=True)
