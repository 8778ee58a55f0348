"""Rigs with few channels to spare, above all the paper's two sensors. Nothing below this package knows of them.

A frame of such a rig has several solutions, and leaves next to no residual. The volume, the magnet's constant
strength and continuity have to stand in for the missing channels.
"""
