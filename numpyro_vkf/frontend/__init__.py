"""From a NumPyro model and its arguments to a `StateSpaceModel`."""
