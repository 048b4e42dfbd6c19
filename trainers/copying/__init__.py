"""Moves a worker's state to other workers, a piece of a tensor at a time."""
