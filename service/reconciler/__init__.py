"""Compares what the rows want with what runs, and acts on the difference. Start reading at `loop.py`.

It may use `shoal.schedulers`, the runtime's interface, `searches`, `active`, and the folders below those.
"""
