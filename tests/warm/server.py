"""Imports everything once, then forks a process for each relay that connects."""

import atexit
import contextlib
import faulthandler
import gc
import importlib
import io
import marshal
import os
import pkgutil
import runpy
import select
import signal
import socket
import sys
import tempfile
import traceback

from tests import warm

exit_code = None


@atexit.register  # first, so that it runs last
def _skip_teardown():
    if exit_code is not None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(exit_code)


def load():
    import pipeline
    from pipeline.cli.main import main
    from pipeline.report import markup
    from tests.doubles import tensorrt

    for found in pkgutil.walk_packages(pipeline.__path__, "pipeline."):
        if found.name not in ("pipeline.__main__", "pipeline.deploy.infer"):
            with contextlib.suppress(ImportError):  # an extra that is not installed
                importlib.import_module(found.name)
    importlib.import_module("tests.doubles.arithmetic").kernels()
    tensorrt.rtx_api()
    for name in markup.templates().list_templates():
        markup.templates().get_template(name)
    with contextlib.redirect_stdout(io.StringIO()):
        main(["--cfg", "job", "stages=[build]"])  # Hydra finds its plugins and builds its grammar on first use
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.fsync = lambda descriptor: None
    gc.freeze()


def serve(listener):
    """Returns a request, in the forked process only."""
    pids, relays = {}, {}  # a relay's process; and the relay of a pipe that closes when that process ends
    while True:
        for ready in select.select([0, listener, *pids, *relays], [], [])[0]:
            if ready == 0:
                for pid in pids.values():
                    os.kill(pid, signal.SIGKILL)
                sys.exit()
            elif ready is listener:
                relay = listener.accept()[0]
                try:
                    streams = socket.recv_fds(relay, 1, 3)[1]
                    with relay.makefile("rb") as file:
                        request = marshal.load(file)
                except (EOFError, OSError):  # it was killed before it had asked
                    request = None
                if request:
                    ended, alive = os.pipe()
                    if (pid := os.fork()) == 0:
                        for other in (listener, relay, *(item for item, _ in relays.values())):
                            other.close()
                        return streams, *request
                    pids[relay], relays[ended] = pid, (relay, pid)
                    streams.append(alive)
                for descriptor in streams:
                    os.close(descriptor)
            elif ready in pids:
                number = b""
                with contextlib.suppress(OSError):
                    number = ready.recv(1)
                os.kill(pids[ready] if number else pids.pop(ready), number[0] if number else signal.SIGKILL)
            elif ready in relays:
                relay, pid = relays.pop(ready)
                pids.pop(relay, None)
                with relay, contextlib.suppress(OSError):
                    relay.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
                os.close(ready)


def become(streams, folder, variables, arguments):
    from tests import doubles

    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.stdout, sys.stderr = (
        open(number, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    tempfile.tempdir = None
    sys.path[:0] = [folder, *filter(None, variables.get("PYTHONPATH", "").split(os.pathsep))]
    warm.use_for_children(setattr)
    if doubles.VARIABLE in variables:
        doubles.install_in_this_process()
    if arguments[:2] == ["-X", "faulthandler"]:
        faulthandler.enable()
        arguments = arguments[2:]
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {"__name__": "__main__"})
    elif arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = arguments, os.path.dirname(os.path.abspath(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    load()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(sys.argv[1])
    listener.listen(64)
    print("ready", flush=True)
    request = serve(listener)
    try:
        become(*request)
        exit_code = 0
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        exit_code = 1 if isinstance(stop.code, str) else stop.code or 0
    except BaseException:
        traceback.print_exc()
        exit_code = 1
