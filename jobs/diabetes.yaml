# Regression from a table. Predictions and errors are in the target's own units.
device: cpu
data: {train: data/diabetes.csv, label: progression, val: 0.2}
model:
  layers: [{type: dense, units: 16}, tanh, {type: dense, units: 1}]
task: regression
optimizer: {type: adamw, lr: 0.01, weight_decay: 1}
schedule: cosine
train: {epochs: 100, batch_size: 64}
