"""Reads the user's model, and decides its interface, its profiles and the samples that it is run on."""
