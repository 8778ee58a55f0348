from .paper.denoise import *  # noqa: F403
