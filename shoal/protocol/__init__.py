"""What a job's workers, supervisors and coordinator say to each other, and the ledger of samples.

It may use the job spec, and neither torch nor Ray.
"""
