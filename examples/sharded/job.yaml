# `shoal submit examples/sharded/job.yaml --wait` uploads this folder and runs the command in it.
name: sharded
command: python train.py
params: {steps: 200}
workers: {min: 2, max: 4, per_block: 2, sharded: true}
