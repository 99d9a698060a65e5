"""Turns what is known about an engine, from a run folder or from trtexec's files, into advice."""
