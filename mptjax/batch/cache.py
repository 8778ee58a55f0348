"""Keeping compiled code between runs."""

import contextlib
import os

import jax
import platformdirs


def use_compilation_cache() -> None:
    """Turn on JAX's cache in the user's cache folder, unless JAX_COMPILATION_CACHE_DIR names another."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    if jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError):  # a read-only home only costs time
            folder = platformdirs.user_cache_dir("mptjax", ensure_exists=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", folder)
