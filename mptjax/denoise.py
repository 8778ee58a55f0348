"""The paper's denoisers: wavelet shrinkage, and the networks with their weights."""

from mptjax.paper import denoise

__getattr__, __dir__, __all__ = denoise.__getattr__, denoise.__dir__, denoise.__all__
