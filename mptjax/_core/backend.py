"""Which of two layouts of the same computation suits the device."""

from typing import Any

import jax


def setting(name: str) -> Any:
    """One of JAX's. Its `config.values` would gather them all, which takes as long as fitting a frame."""
    return getattr(jax.config, name)


def default_device() -> Any:
    """The device, or the name of the platform, that `jax.default_device` has chosen; `None` if it has not."""
    return setting("jax_default_device")


def on_cpu() -> bool:
    """Whether to lay work out for a CPU's caches, and not for an accelerator's many lanes. Both give one answer."""
    chosen = default_device()
    return (getattr(chosen, "platform", chosen) or jax.default_backend()) == "cpu"
