# `shoal submit examples/lightning/job.yaml --wait`, and then `shoal download JOB` for its checkpoints and logs.
name: lightning
command: python train.py
requirements: [lightning>=2.6]
workers: {min: 1, max: 2}
