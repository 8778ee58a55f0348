"""Several magnets in each frame, with no initial guess (see docs/maths.md)."""
