"""The whole-trajectory estimate (see docs/maths.md).

A recording is cut into overlapping windows, which are solved side by side. Arrays are (frames, ·, windows).
"""
