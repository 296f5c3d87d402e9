"""What the workers of all back ends share."""
