"""One optimiser step on one worker: its micro-batches, accumulation, schedule and checks.

It uses no other folder of `shoal.trainers`.
"""
