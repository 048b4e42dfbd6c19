# `shoal submit examples/trainer/job.yaml --wait`, and then `shoal download JOB` for the adapter in JOB/out.
name: trainer
command: python train.py
requirements: [transformers, accelerate, peft]
workers: {min: 1, max: 2}
