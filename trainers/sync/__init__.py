"""Averaging: within a block, between blocks, and compressed on the way.

It may use `state` and `step`.
"""
