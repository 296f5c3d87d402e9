"""Benchmark order, forking and vector environments."""
