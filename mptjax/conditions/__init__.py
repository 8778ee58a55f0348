"""What a recording as a whole tells about its frames: its clock, its noise, its disturbances and its faulty channels.

The work on each frame is jitted. The statistics over frames are written for NumPy and JAX alike, with a leading
axis of recordings, so that an ordinary call has nothing to compile for them.
"""
