# `shoal submit examples/gan/job.yaml --wait`, and then `shoal download JOB` for the pictures and the generator.
name: gan
command: python train.py
params:
  path: /usr/share/datasets/fashion-mnist  # Debian's package dataset-fashion-mnist
  epochs: 5
workers: {min: 1, max: 2}
