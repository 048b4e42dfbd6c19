"""The control plane, and what it runs on Ray. `app.py` puts it together.

It may use `shoal.schedulers`, and never torch, FastAPI, `shoal.api` or `shoal.trainers`.
Its folders are layers, listed in `pyproject.toml`: each imports only from those below it.
"""
