# `shoal submit examples/keras/search.yaml --wait` follows the leaderboard.
name: keras-search
command: python train.py --lr ${params.lr} --width ${params.width}
requirements: [keras==3.16.0, jax==0.10.2]
env: {KERAS_BACKEND: jax}
elastic: false
search:
  metric: val_accuracy
  mode: max
  trials: 8
  grace_epochs: 5
  space:
    params.lr: {loguniform: [1e-5, 1e-2]}
    params.width: {choice: [16, 64, 256]}
