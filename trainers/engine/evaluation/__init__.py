"""A worker's half of an evaluation. Start reading at `evaluator.py`."""
