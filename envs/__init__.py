"""The environments: actions, observations and rewards."""
