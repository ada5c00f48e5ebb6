"""The Gaussian-sum filter, and `update`."""
