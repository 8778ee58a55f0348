"""Devices, blocks, threads, caches and progress. All of the package's state lives here."""
