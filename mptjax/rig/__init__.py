"""Sensors, volume and noise: the one measurement model."""
