"""Arrays, checks, small-matrix algebra and statistics. Everything here is a pure function."""
