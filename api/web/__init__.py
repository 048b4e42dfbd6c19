"""The web pages. The server renders them, and a few small scripts keep them fresh.

They may use `shoal.service` and `shoal.api.rest`.
"""
