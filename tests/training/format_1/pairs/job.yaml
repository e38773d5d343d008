device: cpu
data: {train: data.npz, inputs: {left: left, right: right}, label: same, val: 0.25}
model:
  layers:
    - {type: dense, name: one, from: left, units: 3}
    - {type: dense, name: other, share: one, from: right, units: 3}
    - {type: distance, from: [one, other]}
loss: contrastive
optimizer: {type: muon, lr: 0.02}
train: {epochs: 3, batch_size: 4}
