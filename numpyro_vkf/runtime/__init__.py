"""Plumbing around JAX: compiling, eager work, caches and progress bars."""
