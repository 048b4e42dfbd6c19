"""A job's coordinator: the owner of its membership, its ledger and each commit, for one attempt.

Start reading at `attempt.py`, which takes in all that happens. `decisions.py` chooses the next of the phases
in `training.py`, and `block_failures.py` handles a block that dies. `plain_script` follows a job whose script
has no session. It may use `shoal.protocol` and `shoal.storage`, and neither SQL nor Ray.
"""
