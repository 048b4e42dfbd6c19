"""What the `recovery`, `replay` and `checkpoint` benchmarks share. It has no command of its own.

`contenders` runs Shoal, Ray Train and torchft, `steps` measures them by the steps that they log, and
`spot_trace` scales a trace of spot nodes down. `workload/` holds the scripts that the workers run.
"""
