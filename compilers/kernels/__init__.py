"""The tiled kernels of Optimize-v1 as plain values, which need no TVM."""
