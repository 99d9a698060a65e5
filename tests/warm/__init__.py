"""Starts Python processes in milliseconds, by forking one that has imported everything already.

Imports are most of what a small run costs. A warm process is still a process of its own, with its own environment,
streams and exit code. It differs in having every module loaded, and in that its parent is the server: tests of
start-up or of the process tree use `support.start`. Windows has no fork, so every process is an ordinary one there.
"""

import atexit
import os
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

SOCKET = "PIPELINE_TEST_WARM"
AVAILABLE = sys.platform == "linux" and not os.environ.get("PIPELINE_TEST_COLD")
_HERE = Path(__file__).parent
_TEMPORARY = tempfile.gettempdir()  # not a test's folder, whose path can be too long for a socket
_ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": "-1", "PYTHONIOENCODING": "utf-8"}
_address = os.environ.get(SOCKET)


def _start_server():
    folder = tempfile.mkdtemp(prefix="warm-", dir=_TEMPORARY)
    address = os.path.join(folder, "socket")
    server = subprocess.Popen(
        [sys.executable, "-m", "tests.warm.server", address],
        cwd=_HERE.parents[1],
        env=_ENVIRONMENT | {SOCKET: address},
        stdin=subprocess.PIPE,  # it ends when this closes
        stdout=subprocess.PIPE,
        start_new_session=True,
    )
    atexit.register(shutil.rmtree, folder)
    atexit.register(server.communicate)
    assert server.stdout.readline() == b"ready\n", "the warm server did not start"
    return address


def python():
    """A command that stands in for `python`, before -m, -c or a script."""
    global _address
    if not AVAILABLE:
        return [sys.executable]
    _address = _address or _start_server()
    return [sys.executable, "-I", "-S", str(_HERE / "relay.py"), _address]


def use_for_children(assign):
    """Make the pipeline's own child processes warm ones."""
    from pipeline.cli.selftest import commands
    from pipeline.core import process

    def warmed(start):
        return lambda command, **options: start([*python(), *command[1:]], **options)

    changes = {"Popen": warmed(subprocess.Popen), "run": warmed(subprocess.run)}
    for module in (process, commands):
        assign(module, "subprocess", types.SimpleNamespace(**vars(subprocess) | changes))
