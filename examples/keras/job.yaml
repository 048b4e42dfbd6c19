# `shoal submit examples/keras/job.yaml --wait`, and then `shoal download JOB` for model.keras.
name: keras
command: python train.py
requirements: [keras==3.16.0, jax==0.10.2]
env: {KERAS_BACKEND: jax}
elastic: false
stop: {metric: val_accuracy, mode: max, patience: 10}
