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
  train: /tmp/example/pairs/data.npz
  val: 0.25
  split_seed: 0
  label: [same]
  inputs:
    left: [left]
    right: [right]
  resize: stretch
  pages: refuse
  unreadable: refuse
  normalize: auto
  augment: []
model:
  layers:
  - {type: dense, name: one, from: left, lr_mult: 1.0, bias: true, units: 3}
  - {type: dense, name: other, from: right, lr_mult: 1.0, share: one, bias: true,
    units: 3}
  - type: distance
    name: distance1
    from: [one, other]
    eps: 1.0e-06
  partial: false
  lr_mult: {}
  decay_mult: {}
task: {type: similarity}
loss: {type: contrastive, margin: 1.0}
optimizer:
  type: muon
  lr: 0.02
  weight_decay: 0.1
  momentum: 0.95
  nesterov: true
  ns_coefficients: [3.4445, -4.775, 2.0315]
  ns_steps: 5
  eps: 1.0e-07
schedule: {type: constant, warmup: 0.0}
train: {epochs: 3, batch_size: 4, monitor: auto, checkpoint_every: 1.0e-09}
