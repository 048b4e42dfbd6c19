"""Checkpoints of sharded blocks, in which each worker writes and reads only its own part of the state."""
