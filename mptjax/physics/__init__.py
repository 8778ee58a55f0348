"""The field of a source, apart from any sensor or solver."""
