"""Handles Ctrl-C, a scheduler's SIGTERM and Windows' Ctrl-Break, which all end a command in the same way."""

from __future__ import annotations

import contextlib
import signal

_received_signals: list[int] = []


def listen() -> None:
    """Makes each of these signals raise KeyboardInterrupt."""
    _received_signals.clear()
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        with contextlib.suppress(AttributeError, ValueError):  # not on this OS, or not on the main thread
            if name != "SIGINT" or signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
                signal.signal(getattr(signal, name), _interrupt)


def _interrupt(number: int, frame: object) -> None:
    _received_signals.append(number)
    raise KeyboardInterrupt


def was_interrupted(error: BaseException) -> bool:
    """Returns whether an error was caused by an interrupt.

    An interrupt inside the import of a compiled module comes out as an ImportError, or as another failure.
    """
    return isinstance(error, KeyboardInterrupt) or bool(_received_signals)
