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
  train: /tmp/example/labels/data.npz
  val: 0.25
  split_seed: 0
  label: [kinds]
  resize: stretch
  pages: refuse
  unreadable: refuse
  normalize: auto
  augment:
  - {type: flip, direction: horizontal, probability: 0.5}
model:
  layers:
  - type: conv
    name: conv1
    lr_mult: 1.0
    bias: false
    channels: 2
    kernel: [3, 3]
    stride: [1, 1]
    dilation: [1, 1]
    groups: 1
    padding: same
  - {type: batch_norm, name: batch_norm1, lr_mult: 1.0, eps: 1.0e-05, momentum: 0.1}
  - {type: relu, name: relu1}
  - {type: dense, name: dense1, lr_mult: 1.0, bias: true, units: classes}
  partial: false
  lr_mult: {}
  decay_mult: {}
task:
  type: multi_label
  classes: []
  threshold: 0.5
  separators: ;,|
loss: {type: binary_cross_entropy}
optimizer: {type: sgd, lr: 0.05, weight_decay: 0.0, momentum: 0.9, dampening: 0.0,
  nesterov: false}
schedule: {type: constant, warmup: 0.0}
train: {epochs: 3, batch_size: 4, monitor: auto, checkpoint_every: 1.0e-09}
