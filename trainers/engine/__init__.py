"""A worker's half of the round. Training loops drive `session.py`, and `worker.py` carries out orders.

It may use `sync`, `state`, `step` and `data`.
"""
