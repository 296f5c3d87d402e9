"""Tiled kernels as plain values, which need no TVM."""
