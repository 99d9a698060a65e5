"""Reads what trtexec takes and writes: command lines, logs and JSON exports."""
