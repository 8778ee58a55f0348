"""Which of two layouts of the same computation suits the device."""

import jax


def on_cpu() -> bool:
    """Whether to lay work out for a CPU's caches, and not for an accelerator's many lanes. Both give one answer."""
    return jax.default_backend() == "cpu"
