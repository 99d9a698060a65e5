"""Implements `doctor --self-test`, which takes small models through every stage on this host."""
