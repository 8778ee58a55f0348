"""Calibrating a rig: from an empty recording, from reference poses, or from a magnet waved through it."""
