"""Posteriors for a `Chain`. Nothing here knows about NumPyro's handlers."""
