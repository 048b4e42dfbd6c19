# `shoal submit examples/language-model/job.yaml --wait` uploads this folder and runs the command in it.
name: language-model
command: python train.py
params: {steps: 2000, validate_every: 250, batch_size: 32}
workers: {min: 1, max: 4}
checkpoints:
  best: {metric: val_loss}
