"""Two public names of `relay_gym.agents.tuning`, under the paths that the manual gives them."""
