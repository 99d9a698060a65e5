"""Calls functions in a spawned child, so that a crash, a hang or Ctrl-C costs that child alone.

multiprocessing is not used: it imports the caller's main module again, and joblib's workers may not use it.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import IO, TYPE_CHECKING, Any, Literal, TypeVar

from pipeline.core import system, time_limits
from pipeline.core.errors import BuildError, expected

if TYPE_CHECKING:
    pass

Progress = Callable[[str, float, float | None], None]


T = TypeVar("T")
Timeout = float | Literal["default"] | None  # None waits for ever
log = logging.getLogger(__name__)

_START = "import sys, json; sys.path[:] = json.loads(sys.argv[1]); from pipeline.core.process import serve; serve()"
_POLL_S = 0.1
_to_parent: IO[bytes] | None = None
_sending = threading.Lock()


class ChildDiedError(BuildError):
    """The child ended without an answer."""


class ChildCrashedError(ChildDiedError):
    """The child died of a fault of its own, and was not killed."""


class ChildTimeoutError(BuildError):
    """The child was stopped at its time limit."""


class ChildProcess:
    """Owns a child process. It starts on first use, and again after it has died."""

    def __init__(self, name: str) -> None:
        self._name, self._retired = name, False
        self._process: subprocess.Popen[bytes] | None = None
        self._messages: queue.Queue[Any] = queue.Queue()
        self._readers: list[threading.Thread] = []

    def start(self) -> subprocess.Popen[bytes]:
        """Returns the process, which is started if it is not running."""
        if self._retired:
            raise ChildDiedError(f"the {self._name} process was stopped.")
        if self._process is None:
            command = [sys.executable, "-X", "faulthandler", "-c", _START, json.dumps(list(map(str, sys.path)))]
            pipe = subprocess.PIPE
            child = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, **system.own_process_group())
            self._process, self._messages = child, queue.Queue()
            self._readers = [_thread(_receive, child.stdout, self._messages), _thread(self._log_output, child.stderr)]
        return self._process

    def post(self, function: Callable[..., object], *arguments: object) -> None:
        """Start a call whose outcome nobody waits for, such as a slow import."""
        self._request((function, arguments, False))

    def call(
        self,
        function: Callable[..., T],
        *arguments: object,
        on_event: Callable[[Any], None] | None = None,
        timeout_s: Timeout = "default",
    ) -> T:
        """Calls the function in the child and waits for it, by default for as long as its own limit allows."""
        if timeout_s == "default":
            return self._call_within_default(function, arguments, on_event)
        deadline = None if timeout_s is None else time.monotonic() + timeout_s
        try:
            self._request((function, arguments, True))
            kind, value = self._answer(on_event, deadline)
        except BaseException:
            self.close()
            raise
        if kind == "error":
            raise value
        return value

    def _call_within_default(
        self, function: Callable[..., T], arguments: tuple[object, ...], on_event: Callable[[Any], None] | None
    ) -> T:
        limit = time_limits.limit_of(function)
        limit_s = time_limits.in_force(limit.seconds(*arguments))
        try:
            return self.call(function, *arguments, on_event=on_event, timeout_s=limit_s)
        except ChildTimeoutError:
            raise ChildTimeoutError(
                f"{self._name} was still {limit.activity} after {limit_s:g} s, and was stopped.",
                f"{limit.fix} {time_limits.LONGER}",
            ) from None

    def close(self) -> None:
        """Kill the child. It holds nothing that needs saving: the parent publishes what it makes."""
        child, self._process = self._process, None
        if child and child.stdin:
            child.kill()
            with contextlib.suppress(OSError):
                child.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
            for reader in self._readers:
                reader.join(0.2)

    def retire(self) -> None:
        """Close for good, so that a background thread cannot start another."""
        self._retired = True
        self.close()

    def _request(self, request: object) -> None:
        pipe = self.start().stdin
        assert pipe
        with contextlib.suppress(OSError):  # a dead child is noticed by the reader
            _send(pipe, request)

    def _answer(self, on_event: Callable[[Any], None] | None, deadline: float | None) -> tuple[str, Any]:
        while deadline is None or time.monotonic() < deadline:
            try:
                message = self._messages.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if message is None:
                raise self._death()
            if message[0] != "event":
                return message
            if on_event:
                on_event(message[1])
        raise ChildTimeoutError(f"the {self._name} process passed its time limit and was stopped.")

    def _death(self) -> ChildDiedError:
        code = self._process.wait() if self._process else 0  # another thread may have closed it
        self._readers[1].join(1)
        how = f"signal {-code}" if code < 0 else f"exit code {code}"
        if code in (-9, -15):
            fix = "it was killed, most often for want of memory: use smaller shapes, or run fewer jobs at once."
            return ChildDiedError(f"the {self._name} process died ({how}).", fix)
        return ChildCrashedError(f"the {self._name} process died ({how}).", "the log has its last output.")

    def _log_output(self, pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                log.info("%s", line.decode("utf-8", "replace").rstrip())


def call_once(name: str, function: Callable[..., T], *arguments: object, timeout_s: Timeout = "default") -> T:
    """Makes one call in a child of its own."""
    with contextlib.closing(ChildProcess(name)) as child:
        return child.call(function, *arguments, timeout_s=timeout_s)


def in_background(function: Callable[..., T], *arguments: object) -> Callable[[], T]:
    """Start a call on a thread that does not hold up an exit. Returns a wait for it that Ctrl-C can end."""
    outcome: dict[str, Any] = {}

    def work() -> None:
        try:
            outcome["result"] = function(*arguments)
        except BaseException as error:
            outcome["error"] = error

    def wait() -> T:
        while thread.is_alive():
            thread.join(_POLL_S)
        if "error" in outcome:
            raise outcome["error"]
        return outcome["result"]

    thread = _thread(work)
    return wait


def _thread(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _send(pipe: IO[bytes], message: object) -> None:
    data = pickle.dumps(message, protocol=5)
    with _sending:
        pipe.write(data)
        pipe.flush()


def _receive(pipe: IO[bytes], messages: queue.Queue[Any]) -> None:
    try:
        with pipe, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                messages.put(pickle.load(pipe))
    finally:
        messages.put(None)


def emit(event: object) -> None:
    """Hands a progress event from a child to the caller's `on_event`."""
    if _to_parent:
        _send(_to_parent, ("event", event))


def _receive_until_orphaned(pipe: IO[bytes], requests: queue.Queue[Any]) -> None:
    _receive(pipe, requests)
    os._exit(1)


def serve() -> None:
    """Answers the parent's calls until it goes away. This is the child's main loop."""
    global _to_parent
    # Native libraries print to descriptor 1, and on Windows loading a DLL blocks while a thread reads descriptor 0.
    from_parent, _to_parent = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    output = open(2, "w", encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
    logging.basicConfig(stream=output, format="%(message)s")
    logging.getLogger("pipeline").setLevel(logging.INFO)
    requests: queue.Queue[Any] = queue.Queue()
    _thread(_receive_until_orphaned, from_parent, requests)
    while request := requests.get():
        function, arguments, wants_answer = request
        try:
            answer = ("result", function(*arguments))
        except Exception as error:
            answer = ("error", expected(error) or RuntimeError(f"in a child process:\n{traceback.format_exc()}"))
        if wants_answer:
            _send(_to_parent, answer)
