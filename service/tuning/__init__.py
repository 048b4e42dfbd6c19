"""A search's driver: the process in which Ray Tune proposes trials and judges their results.

Start at `driver.py`. The package may use `ray_internals`, and knows neither the database nor the API. The
server imports only `protocol`, `rungs` and `finite_space`, which need no Ray.
"""
