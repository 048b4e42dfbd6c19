"""The runtime on Ray: its actors, its nodes, and a local cluster.

It may use `node`, `coordinator`, `tuning` and `ray_internals`.
"""
