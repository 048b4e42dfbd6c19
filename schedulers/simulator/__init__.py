"""Replays a workload under a policy. The policy is the very code that the live service runs.

It may use all of `shoal.schedulers`, and nothing there uses it.
"""
