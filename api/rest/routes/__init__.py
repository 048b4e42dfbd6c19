"""The routes, a module for each resource.

Each is a thin call to a function of `shoal.service`, with the inputs of `shoal.api.rest.inputs`.
"""
