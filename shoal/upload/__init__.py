"""A job's folder on its way to the server: which files go, and the archive that holds them.

It may use `shoal.text` and `shoal.errors`.
"""
