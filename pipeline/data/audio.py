"""Reads an audio file as a speech model takes it: a normalized waveform, or Whisper's log-mel spectrogram."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.core.units import format_shape
from pipeline.graph.vision.images import UnreadableError

_WAVEFORM, _WHISPER = "Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor"
_VARIANCE_FLOOR = 1e-7
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / np.log(6.4)
_HIGHEST_HZ = 8000
_PAUSE_S = 0.3  # a window ends in the middle of the quietest stretch of this length


@dataclass(frozen=True)
class AudioWindow:
    """Holds the spectrogram of as much of a recording as the model hears at once."""

    features: np.ndarray  # float32 [bands, frames]
    start_s: float
    end_s: float


@dataclass(frozen=True)
class LogMel:
    """Computes Whisper's spectrogram, which always covers the same length of audio."""

    bands: int
    window: int
    hop: int
    seconds: int

    def of(self, waveform: np.ndarray, rate: int) -> np.ndarray:
        """Returns [bands, frames] for a waveform of the full length."""
        centred = np.pad(waveform.astype(np.float64), self.window // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self.window)[:: self.hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.window + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters(rate) @ power.T, 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)

    def _filters(self, rate: int) -> np.ndarray:
        """Returns triangles of equal area that are evenly spaced on the mel scale."""
        mels = np.linspace(0, _KNEE_MELS + _MELS_PER_LOG * np.log(_HIGHEST_HZ / _KNEE_HZ), self.bands + 2)
        edges = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG))
        bins = np.fft.rfftfreq(self.window, 1 / rate)
        triangles = [np.interp(bins, edges[band : band + 3], [0, 1, 0]) for band in range(self.bands)]
        return np.asarray(np.array(triangles) * (2 / (edges[2:] - edges[:-2]))[:, None])


@dataclass(frozen=True)
class FeatureExtractor:
    """Holds what a preprocessor_config.json says of audio."""

    rate: int
    normalize: bool
    padding_value: float
    log_mel: LogMel | None

    @staticmethod
    def of(config: Mapping[str, Any]) -> FeatureExtractor:
        """Reads the config, with the defaults of transformers. Other kinds of features are refused."""
        kind = config.get("feature_extractor_type") or (_WAVEFORM if config.get("feature_size", 1) == 1 else "unnamed")
        if kind not in (_WAVEFORM, _WHISPER):
            raise InputError(
                f"the processor's feature extractor is {kind}, and only {_WAVEFORM} and {_WHISPER} are supported.",
                "compute the features with the model's own library, and give them as .npy or .npz files.",
            )
        log_mel = None
        if kind == _WHISPER:
            log_mel = LogMel(
                bands=config.get("feature_size", 80),
                window=config.get("n_fft", 400),
                hop=config.get("hop_length", 160),
                seconds=config.get("chunk_length", 30),
            )
        normalize = kind == _WAVEFORM and config.get("do_normalize", True)
        return FeatureExtractor(config["sampling_rate"], normalize, config.get("padding_value", 0.0), log_mel)

    def sample_limit(self, max_length: int | None) -> int | None:
        """Returns the most samples of a waveform that are used, where the model's input takes `max_length`."""
        return self.log_mel.seconds * self.rate if self.log_mel else max_length

    def encode(self, path: Path, max_length: int | None) -> tuple[dict[str, np.ndarray], bool]:
        """Returns a batch of one, and whether the audio was truncated."""
        limit = self.sample_limit(max_length)
        whole = read_waveform(path, self.rate, limit)
        waveform = whole[:limit]
        if self.log_mel and limit:
            mask = np.arange(0, limit, self.log_mel.hop) < len(waveform)
            arrays = {"input_features": self._spectrogram(waveform), "attention_mask": mask.astype(np.int64)}
        else:
            if self.normalize:
                waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + _VARIANCE_FLOOR)
            arrays = {"input_values": waveform.astype(np.float32), "attention_mask": np.ones(len(waveform), np.int64)}
        return {name: array[None] for name, array in arrays.items()}, len(waveform) < len(whole)

    def windows(self, audio: Path | np.ndarray, rate: int | None = None) -> Iterator[AudioWindow]:
        """Yields the spectrograms of a whole file, or of a waveform at `rate`, which is the model's own by default."""
        if self.log_mel is None:
            raise InputError(
                f"the processor's feature extractor is {_WAVEFORM}, and generating text needs {_WHISPER}.",
                "check that model.processor is this model's own.",
            )
        waveform = read_waveform(audio, self.rate) if isinstance(audio, Path) else self._from_array(audio, rate)
        start, limit = 0, self.log_mel.seconds * self.rate
        while start < len(waveform):
            end = start + self._window_length(waveform[start:], limit)
            yield AudioWindow(self._spectrogram(waveform[start:end]), start / self.rate, end / self.rate)
            start = end

    def _from_array(self, waveform: np.ndarray, rate: int | None) -> np.ndarray:
        import soxr

        if waveform.ndim != 1 or not waveform.size or waveform.dtype.kind != "f" or not np.isfinite(waveform).all():
            raise InputError(
                f"{waveform.dtype} {format_shape(waveform.shape)} is not a waveform.",
                "give the finite samples of one channel, as floats from -1 to 1.",
            )
        waveform = waveform.astype(np.float32)
        return waveform if rate in (None, self.rate) else np.asarray(soxr.resample(waveform, rate, self.rate))

    def _window_length(self, waveform: np.ndarray, limit: int) -> int:
        """Returns how many samples the next window takes. It ends at a pause, since a word that is cut is misheard."""
        if len(waveform) <= limit:
            return len(waveform)
        first, last = (
            limit * 2 // 3,
            min(limit, len(waveform) - limit // 10),
        )  # a very short last window is misheard too
        pause = min(int(_PAUSE_S * self.rate), (last - first) // 2)
        energy = np.cumsum(np.square(waveform[first:last], dtype=np.float64))
        return first + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2

    def _spectrogram(self, waveform: np.ndarray) -> np.ndarray:
        assert self.log_mel
        missing = self.log_mel.seconds * self.rate - len(waveform)
        return self.log_mel.of(np.pad(waveform, (0, missing), constant_values=self.padding_value), self.rate)


def read_waveform(path: Path, rate: int, limit: int | None = None) -> np.ndarray:
    """Returns the mean of a file's channels at this rate. At most a second more than `limit` samples is decoded."""
    import soundfile
    import soxr

    try:
        with path.open("rb") as stream, soundfile.SoundFile(stream) as sound:
            file_rate = sound.samplerate
            frames = (limit + rate) * file_rate // rate if limit else -1
            waveform = sound.read(frames, dtype="float32", always_2d=True).mean(axis=1)
    except (soundfile.SoundFileError, PermissionError) as error:
        raise UnreadableError(f"'{path}' cannot be read as audio.", "save it again as WAV or FLAC.") from error
    if file_rate != rate:
        waveform = soxr.resample(waveform, file_rate, rate)
    if not len(waveform):
        raise UnreadableError(f"'{path}' holds no sound.", "remove the file, or record it again.")
    return np.asarray(waveform, np.float32)
