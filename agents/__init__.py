"""Policies, baselines, cost models, training and evaluation."""
