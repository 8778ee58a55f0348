"""The field of a magnet, apart from any sensor or solver."""
