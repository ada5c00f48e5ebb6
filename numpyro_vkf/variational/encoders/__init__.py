"""The LSTMs that a guide trains."""
