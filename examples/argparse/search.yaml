# shoal submit examples/argparse/search.yaml --wait
name: spirals
command: >-
  python train.py --optimizer ${params.optimizer} --lr ${params.lr} --momentum ${params.momentum}
  --depth ${params.depth} --epochs ${params.epochs} --seed ${params.seed} --note ${params.note}
params:
  momentum: 0
  epochs: 40
  seed: 0
  note: it's "one" argument, $(even now)
outputs: [runs/]
search:
  metric: val_loss
  rank_by: best  # The script keeps the weights of its best epoch.
  trials: 12
  space:
    params.optimizer: {choice: [sgd, adam]}
    params.lr: {loguniform: [1e-4, 0.3]}
    params.momentum: {uniform: [0.5, 0.95], when: {params.optimizer: sgd}}
    params.depth: {integer: [1, 4]}
