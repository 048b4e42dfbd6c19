"""A worker's half of the round: it carries out the coordinator's orders. Start reading at `worker.py`.

It may use `sync`, `state`, `step` and `data`.
"""
