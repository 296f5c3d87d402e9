"""The agents of Layout that need no training. The trained one is in `cost_model`."""
