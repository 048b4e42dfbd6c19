"""A job's coordinator: the owner of its membership, its ledger and each commit, for one attempt.

Start reading at `attempt.py`. It may use `shoal.protocol` and `shoal.storage`, and neither SQL nor Ray.
"""
