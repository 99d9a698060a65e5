"""The command line. Hydra is used here and nowhere below."""
