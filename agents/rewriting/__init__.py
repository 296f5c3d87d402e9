"""The agents of Rewrite-v0, and `rewrite`, which runs them on a user's graph."""
