"""Saves a trained guide, and a filter's progress."""
