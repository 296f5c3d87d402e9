"""Typed graphs with Relay's operators: building, printing, parsing and evaluating them."""
