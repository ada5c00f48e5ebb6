"""Ways to look at a fitted guide."""
