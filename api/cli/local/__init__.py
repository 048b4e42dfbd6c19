"""The commands that do their work in this process, and so need the whole of Shoal to be installed.

They may use `shoal.service` and `shoal.schedulers`, but import them only inside their functions.
"""
