"""The routes, in a module for each resource. Each is a thin call to a function of `shoal.service`.

To add a route, write it in its resource's module, with the parameters of `rest.inputs` and `rest.bodies`.
Then give it a method in `shoal/client/client.py` and a row in the manual's table of routes.
A new module's router is listed in `api/app.py`.
"""
