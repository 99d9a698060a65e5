"""Starts the command line, as `python -m pipeline` or as the console command `trt-pipeline`."""

import gc
import sys


def console_main() -> int:
    """Runs the command in `sys.argv`, and returns its exit code."""
    # Start-up makes many objects and frees few. At the default threshold the collector takes a tenth of a short run.
    gc.set_threshold(200_000)
    from pipeline.cli.main import main

    code = main(sys.argv[1:])
    gc.freeze()  # and there is no point in a last collection
    return code


if __name__ == "__main__":
    sys.exit(console_main())
