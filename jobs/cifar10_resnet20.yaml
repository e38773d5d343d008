# The original ResNet's CIFAR-10 recipe, whose data is downloaded. He, Zhang, Ren and Sun (arXiv:1512.03385,
# section 4.2) take 64,000 steps of 128 images, with the rate divided by ten after 32,000 and 48,000. An epoch
# has 391 steps. This differs from theirs in normalising by channel, and in the 1x1 convolutions of the two
# shortcuts that change shape.
data:
  train: cifar10
  augment: [{type: crop, padding: 4}, flip]
model:
  zoo: resnet20
  decay_mult: {'*': 1}
optimizer: {type: sgd, lr: 0.1, momentum: 0.9, weight_decay: 1e-4}
schedule: {type: multi_step, milestones: [82, 123]}
train: {epochs: 164, batch_size: 128}
