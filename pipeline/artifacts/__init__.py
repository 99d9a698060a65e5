"""Derives and stores what a run needs. Each kind of result has one frozen spec, from which its key follows."""
