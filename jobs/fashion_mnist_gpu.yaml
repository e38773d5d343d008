# Fashion-MNIST for a GPU, downloaded on first use. ResNet-9 for 12 epochs is slow on a CPU.
data:
  train: fashion-mnist
  augment: [{type: crop, padding: 2}, flip]
model: {zoo: resnet9}
loss: {type: cross_entropy, smoothing: 0.1}
optimizer: {type: sgd, lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {type: linear, warmup: 0.25}
train: {epochs: 12, batch_size: 512}
