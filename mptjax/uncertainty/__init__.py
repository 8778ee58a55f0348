"""How well a rig can see: sensitivities, error gains, bounds and maps of them."""
