"""Averaging within and between blocks: the disciplines, the transport and the compressors.

It may use `state` and `step`.
"""
