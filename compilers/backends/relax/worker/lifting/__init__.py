"""The way back: from a Relax module to a graph."""
