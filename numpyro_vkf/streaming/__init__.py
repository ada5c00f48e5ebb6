"""`update`."""
