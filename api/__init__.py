"""The ways in: the REST API (`rest`), the web pages (`web`) and the command line (`cli`).

They may use `shoal.service` and `shoal.schedulers`, and never torch or `shoal.trainers`.
"""
