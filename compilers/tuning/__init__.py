"""Optimize below its environment: the spaces of choices, a plan in the making, and its measurer."""
