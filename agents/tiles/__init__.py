"""The agents of Optimize-v1, the ranking model, and the search that uses both."""
