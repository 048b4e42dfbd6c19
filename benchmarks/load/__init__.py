"""The benchmark of the control plane under load.

`__main__` measures, `traffic` sends the requests, and `past_jobs` fills the database. `bare_api` is the
minimal server that Shoal is compared with. `workload/` holds the script of the job that reports metrics.
"""
