"""Writes a model's output as a WAV file, for `infer --wav`."""

from __future__ import annotations

import wave
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.units import format_shape
from pipeline.deploy.answering.deployed_model import DeployedModel
from pipeline.graph.execution.synthetic import Arrays
from pipeline.report.text import short


@dataclass
class SoundWriter:
    """Writes each sample's waveform to a file of its own: the first to `path`, and then to `NAME-2.wav` and so on."""

    path: Path
    output: str
    rate: int
    written: int = 0

    @staticmethod
    def of(model: DeployedModel, path: Path, rate: int | None) -> SoundWriter:
        """Finds the output that is audio, and its rate, before anything runs."""
        if path.suffix.lower() != ".wav" or path.is_dir():
            raise InputError(f"--wav names '{path}'.", "give a file that ends in .wav.")
        floats = [tensor.name for tensor in model.outputs if "float" in tensor.dtype]
        names = [name for name, task in model.facts.tasks.items() if task == "waveforms"] or floats
        if len(names) != 1:
            raise InputError(
                f"it is not known which output of '{model.name}' is audio.",
                "build it with verify.task={NAME:waveforms} for that output.",
            )
        if not rate and (processor := model.facts.processor):
            rate = (processor.config("preprocessor_config.json") | processor.config("config.json")).get("sampling_rate")
        if not rate:
            raise InputError(
                f"'{model.name}' does not say how many samples make a second.",
                "add --sample-rate. A Piper voice has it in its .onnx.json, and it is often 22050.",
            )
        return SoundWriter(path, names[0], int(rate))

    def write(self, outputs: Arrays) -> Values:
        """Writes one waveform as 16-bit samples, and returns the answer that describes it."""
        waveform = outputs[self.output]
        if sum(size > 1 for size in waveform.shape) > 1:
            raise InputError(
                f"the output '{self.output}' is {format_shape(waveform.shape)}, which is not one waveform.",
                "give one sample in each file, or leave out --wav.",
            )
        self.written += 1
        path = self.path if self.written == 1 else self.path.with_stem(f"{self.path.stem}-{self.written}")
        with files.replacing(path) as temporary, wave.open(str(temporary), "wb") as sound:
            sound.setparams((1, 2, self.rate, 0, "NONE", ""))
            sound.writeframes(np.round(np.clip(waveform, -1, 1) * 32767).astype(np.int16).tobytes())
        return {
            "task": "waveforms",
            "outputs": [self.output],
            "file": short(path),
            "seconds": waveform.size / self.rate,
            "clipped": int((np.abs(waveform) > 1).sum()),
        }
