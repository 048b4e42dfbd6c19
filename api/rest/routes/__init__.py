"""The routes, in a module for each resource. Each is a thin call to a function of `shoal.service`.

To add a route, write it in its resource's module, with the parameters of `rest.inputs` and `rest.bodies`.
`docs/architecture.md` lists what else a route needs. A new module's router goes in `api/app.py`.
"""
