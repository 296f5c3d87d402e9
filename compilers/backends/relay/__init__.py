"""Real Relay, in TVM 0.19 under an interpreter of its own."""
