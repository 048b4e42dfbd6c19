"""Measurements of Shoal beside its peers. docs/benchmarks/ has the results and the method.

Run each from the checkout, as `python -m benchmarks.NAME`. `harness` and `elasticity` hold shared parts only.
"""
