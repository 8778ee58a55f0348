"""Files: rigs, recordings and tracks."""
