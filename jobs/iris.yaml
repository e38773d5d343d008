# Classification from a table: Fisher's irises. There is one update for each pass over the data.
device: cpu
data: {train: data/iris.csv, label: species, val: 0.2}
model:
  layers: [{type: dense, units: 16}, tanh, {type: dense, units: classes}]
optimizer: rprop
train: {epochs: 1000, batch_size: full, monitor: loss}
