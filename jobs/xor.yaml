# The smallest problem that needs a hidden layer, by squared error and RPROP.
device: cpu
data: {train: data/xor.csv, label: xor, val: none}
model:
  layers: [{type: dense, units: 8}, tanh, {type: dense, units: 1}, sigmoid]
loss: mse
optimizer: {type: rprop, initial_step: 0.1}
train: {epochs: 100, batch_size: full}
