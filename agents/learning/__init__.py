"""What all tasks learn with: one rollout loop, one PPO, one graph encoder, one weights format."""
