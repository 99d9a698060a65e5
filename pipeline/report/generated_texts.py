"""Words what a generative model wrote, for the terminal."""

from __future__ import annotations

from pipeline.core.record.verify import Check, GeneratedText

_MOST_SAMPLES = 2  # the report has them all
_SAMPLE_WIDTH, _TEXT_WIDTH, _CONTEXT_WIDTH = 40, 64, 24


def lines(check: Check) -> list[str]:
    """Returns a few samples with their texts. Those that differ come first, with the source model's text above."""
    texts = sorted(check.generation.texts, key=lambda text: text.identical) if check.generation else []
    return [line for text in texts[:_MOST_SAMPLES] for line in _lines_of(text)]


def _lines_of(text: GeneratedText) -> list[str]:
    sample = _quoted(text.sample, 0, _SAMPLE_WIDTH)
    if text.identical:
        return [f"{sample} -> {_quoted(text.generated, 0, _TEXT_WIDTH)}"]
    pairs = list(zip(text.reference, text.generated, strict=False))
    parting = next((place for place, (expected, actual) in enumerate(pairs) if expected != actual), len(pairs))
    start = max(parting - _CONTEXT_WIDTH, 0)
    return [
        f"{sample} differs:",
        f"  source model  {_quoted(text.reference, start, _TEXT_WIDTH)}",
        f"  this one      {_quoted(text.generated, start, _TEXT_WIDTH)}",
    ]


def _quoted(text: str, start: int, width: int) -> str:
    """Returns part of a text on one line, with line breaks and control characters escaped."""
    return repr(("..." if start else "") + text[start : start + width] + ("..." if text[start + width :] else ""))
