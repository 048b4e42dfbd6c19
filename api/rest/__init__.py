"""The REST API: its routes, and what every request goes through.

It may use `shoal.service`. The web pages build on it.
"""
