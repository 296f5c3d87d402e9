"""Datasets of benchmarks, and their URIs."""
