"""The routes of each page, and of its charts and forms.

They may use `shoal.service` and the modules beside this folder.
"""
