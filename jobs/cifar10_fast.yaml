# A short CIFAR-10 recipe, whose data is downloaded. After David Page's "How to train your ResNet": a wide,
# shallow network, large batches, and a rate that rises and falls once.
data:
  train: cifar10
  augment: [{type: crop, padding: 4}, flip, {type: cutout, size: 8}]
model: {zoo: resnet9}
loss: {type: cross_entropy, smoothing: 0.1}
optimizer: {type: sgd, lr: 0.2, momentum: 0.9, nesterov: true, weight_decay: 5e-4}
schedule: {type: linear, warmup: 5}
train: {epochs: 30, batch_size: 512}
