"""The space of Optimize-v1: a graph is cut into tiled kernels, and TVM compiles what is left."""
