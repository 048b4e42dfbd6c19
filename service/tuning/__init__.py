"""A search's driver: the process in which Ray Tune proposes trials and judges their results.

It may use `ray_internals`, and knows neither the database nor the API.
"""
