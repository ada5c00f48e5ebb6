"""Linear algebra and Gaussian recursions in pure JAX. Nothing here knows about models."""
