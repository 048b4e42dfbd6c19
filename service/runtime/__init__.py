"""What the control plane runs on the cluster: coordinators, blocks, and the supervisors in them.

The reconciler sees only `interface.py`. It may use `coordinator` and `tuning`, and no SQL.
"""
