"""Fits the checkpoint of an earlier job to the script of the job that continues it."""
