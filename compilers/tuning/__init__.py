"""The space of schedules, the heuristic over it, and measuring plans."""
