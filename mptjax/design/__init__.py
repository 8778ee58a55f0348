"""Sensor layouts designed by gradient."""
