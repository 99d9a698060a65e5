"""Times an engine, and searches for a faster one that still verifies."""
