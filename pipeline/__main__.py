"""python -m pipeline"""

import gc
import sys

if __name__ == "__main__":
    # Start-up makes many objects and frees few. At the default threshold the collector takes a tenth of a short run.
    gc.set_threshold(200_000)
    from pipeline.cli.main import main

    code = main(sys.argv[1:])
    gc.freeze()  # and there is no point in a last collection
    sys.exit(code)
