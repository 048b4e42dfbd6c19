"""Samples: their source, their order, their loading, and the node's cache of data sets.

It uses no other folder of `shoal.trainers`.
"""
