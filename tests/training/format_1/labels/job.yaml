device: cpu
data: {train: data.npz, label: kinds, val: 0.25, augment: [flip]}
model:
  layers: [{type: conv, channels: 2}, batch_norm, relu, {type: dense, units: classes}]
task: multi_label
optimizer: {type: sgd, lr: 0.05, momentum: 0.9}
train: {epochs: 3, batch_size: 4}
