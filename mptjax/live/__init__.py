"""Causal tracking, one frame at a time (see docs/maths.md).

Each file keeps one part of the state, as a named tuple of floats, and has the pure functions that update it.
"""
