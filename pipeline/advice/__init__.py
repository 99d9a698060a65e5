"""From evidence, whether a run of ours or what trtexec left, to findings."""
