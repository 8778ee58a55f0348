"""A user's random key."""

from typing import Any

import jax

from mptjax._core.errors import InputError


def checked_key(key: Any) -> jax.Array:
    """One key, from `jax.random.key` or `jax.random.PRNGKey`, as the former."""
    try:
        typed = key if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    except (AttributeError, TypeError):
        raise InputError(f"expected a random key, such as jax.random.key(0), got {type(key).__name__}") from None
    if typed.shape:
        raise InputError(f"expected one random key, got keys of shape {typed.shape}; use jax.vmap for several")
    return typed
