"""Ships engines: exports in three layouts, whether each is current, and the regression gate."""
