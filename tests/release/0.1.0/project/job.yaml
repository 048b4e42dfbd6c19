tenant: vision
command: python train.py
params: {lr: 0.05}
env: {STAGE: test}
secrets: [API_KEY]
labels: {team: vision}
workers: {min: 2, max: 2, per_block: 1}
sync: {local_steps: 1, block_rounds: 1}
stop: {metric: epochs_done, mode: max, patience: 2}
checkpoints: {keep: 2, best: {metric: error}}
