"""Training the denoising networks."""
