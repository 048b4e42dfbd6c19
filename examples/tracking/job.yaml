# `shoal submit examples/tracking/job.yaml --wait`, `shoal download JOB`, and then `tensorboard --logdir tensorboard`.
name: tracking
command: python train.py
requirements: [tensorboard]  # or wandb, or mlflow-skinny
params: {tracker: tensorboard}  # or wandb, or mlflow
workers: {min: 1, max: 2}
