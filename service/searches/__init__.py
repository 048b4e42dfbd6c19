"""Searches. Tune proposes and judges trials in a driver process, and the reconciler runs them as jobs.

It may use `active`, `jobs`, `tuning`, the runtime's interface, and the folders below those.
"""
