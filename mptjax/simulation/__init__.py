"""Trajectories, readings and the named benchmark scenarios."""
