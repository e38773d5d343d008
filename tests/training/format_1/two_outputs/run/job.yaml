# The job of this run, with every setting written out by cnnctl.
name: job
seed: 0
device: cpu
precision: auto
threads: auto
memory: {level: auto}
tune: {deterministic: true, math_type: tensor_core, budget: 35.0}
parallel: {workers: 1, mode: sync, transport: full, batch_norm: worker, period: 8,
  staleness: 1, timeout: 600.0}
data:
  train: /tmp/example/two_outputs/data.npz
  val: 0.25
  split_seed: 0
  resize: stretch
  pages: refuse
  unreadable: refuse
  normalize: auto
  augment: []
model:
  layers:
  - {type: dense, name: dense1, lr_mult: 1.0, bias: true, units: 4}
  - {type: tanh, name: features}
  - {type: dense, name: kinds, lr_mult: 1.0, bias: true, units: classes}
  - {type: dense, name: area, from: features, lr_mult: 1.0, bias: true, units: 1}
  partial: false
  lr_mult: {}
  decay_mult: {}
outputs:
  kinds:
    task:
      type: multi_label
      classes: []
      threshold: 0.5
      separators: ;,|
    loss: {type: binary_cross_entropy}
    label: [kinds]
    weight: 1.0
  area:
    task:
      type: regression
      targets: []
      mean: []
      std: []
    loss: {type: huber, delta: 1.0}
    label: [area]
    weight: 0.5
optimizer:
  type: adamw
  lr: 0.02
  weight_decay: 0.01
  betas: [0.9, 0.999]
  eps: 1.0e-08
  amsgrad: false
schedule: {type: constant, warmup: 0.0}
train: {epochs: 3, batch_size: 4, ema: 0.5, monitor: auto, checkpoint_every: 1.0e-09}
