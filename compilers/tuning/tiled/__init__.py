"""Tiled kernels as a space: a graph is cut into them, and TVM compiles what is left."""
