"""Finding, naming and leaving out faulty channels.

Which fits to try next depends on the readings, so this runs on the host, in NumPy, and not under `jit`.
"""
