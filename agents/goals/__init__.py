"""The agents of GraphBuild-v1."""
