"""Traced functions whose data are inputs: how they are built, run, cut open and analysed."""
