"""Runs an export or a run on images, text or audio, and reads its outputs in the terms of the task."""
