"""The paper's denoisers: wavelet shrinkage, and the networks with their weights.

The public names are listed in `__init__.pyi` and load on first use, so that the wavelet needs no Flax.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
