"""Poses from single frames."""
