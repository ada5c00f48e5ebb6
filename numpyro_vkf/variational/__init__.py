"""The variational family: the globals' flow, draws of the path, the encoders, and their params."""
