device: cpu
data: {train: data.npz, val: 0.25}
model:
  layers:
    - {type: dense, units: 4}
    - {type: tanh, name: features}
    - {type: dense, name: kinds, units: classes}
    - {type: dense, name: area, from: features, units: 1}
outputs:
  kinds: {task: multi_label, label: kinds}
  area: {loss: huber, label: area, weight: 0.5}
optimizer: {type: adamw, lr: 0.02}
train: {epochs: 3, batch_size: 4, ema: 0.5}
