"""A process that adds entries to the timing caches and the store, and can die at a chosen line of that work.

Usage: writer.py LOCATION NAME ROUNDS [LINE]. It prints each entry once it is stored.
"""

import json
import os
import sys
from pathlib import Path

from pipeline.cache.cache_folder import CacheOrigin
from pipeline.cache.entries import Store
from pipeline.cache.timing_caches import TimingCaches

HERE = CacheOrigin("10.16.1", "13.0", "Test GPU", "8.6", "card", "linux", "host")


def merge(blobs):
    return json.dumps(sorted({entry for blob in blobs for entry in json.loads(blob)})).encode(), [True] * len(blobs)


def entries(location):
    return set(json.loads(merge([offer.data for offer in TimingCaches(location, HERE).offers()])[0]))


def write(location, entry):
    def make(folder):
        (folder / "engine.plan").write_bytes(entry.encode())
        return {}

    caches = TimingCaches(location, HERE)
    offers = caches.offers()
    caches.save(merge([json.dumps([entry]).encode(), *(offer.data for offer in offers)])[0], None, {}, offers, merge)
    Store(location.parent / "store").get_or_create("plans", entry, make)


def die_at(line):
    """Counts the lines that run in the code that writes, and prints the count if it survives."""
    seen = [0]

    def trace(frame, event, argument):
        if frame.f_code.co_name not in (
            "save",
            "_save_to_file",
            "add",
            "remove",
            "replacing",
            "write_bytes",
            "get_or_create",
            "staging",
            "publish",
        ):
            return None
        seen[0] += event == "line"
        if seen[0] == line:
            os._exit(9)
        return trace

    sys.settrace(trace)
    return seen


if __name__ == "__main__":
    lines = die_at(int(sys.argv[4])) if len(sys.argv) > 4 else None
    for turn in range(int(sys.argv[3])):
        write(Path(sys.argv[1]).absolute(), name := f"{sys.argv[2]}-{turn}")
        print(lines[0] if lines else name, flush=True)
