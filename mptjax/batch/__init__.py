"""Tracking files: long ones in chunks, and many at once, here or on a cluster."""
