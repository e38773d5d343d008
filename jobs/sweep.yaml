# A search for the quick start's learning rate, weight decay and dropout. Run it with `cnnctl sweep`.
extends: quickstart.yaml
sweep:
  trials: 20
  space:
    optimizer.lr: {low: 1e-4, high: 1e-1, log: true}
    optimizer.weight_decay: {low: 1e-3, high: 1, log: true}
    model.layers.14.rate: {low: 0, high: 0.6}   # the dropout layer
