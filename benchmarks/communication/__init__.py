"""The benchmark of averaging: slow links, compression, stragglers and large batches.

`__main__` holds its parts, `races` times one run of a contender, and `links` makes the slow network.
`stalls` stops workers, `process_times` reads the service's CPU time, and `data` prepares the tasks' samples.
`large_batch` is the one part that needs no workers. `trainees/` holds the scripts that the workers run.
"""
