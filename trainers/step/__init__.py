"""One optimiser step on one worker: its forward passes, clipping, schedule and checks.

It uses no other folder of `shoal.trainers`.
"""
