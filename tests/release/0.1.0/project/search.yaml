tenant: vision
command: python train.py
search:
  metric: error
  trials: 2
  early_stopping: median
  space:
    params.lr: {loguniform: [0.01, 0.1]}
    sync.local_steps: {choice: [2, 4]}
