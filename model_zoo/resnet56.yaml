# The shortcuts that halve the size are projections.
extends: resnet18.yaml
description: ResNet-56 for CIFAR (He et al., 2015)
input: [32, 32, 3]
classes: 10
layers:
  - {type: conv, name: conv1, channels: 16}
  - {type: batch_norm, name: bn1}
  - relu
  - {type: basic, name: layer1.$i, channels: 16, repeat: 9}
  - {type: stage, name: layer2, channels: 32, depth: 9}
  - {type: stage, name: layer3, channels: 64, depth: 9}
  - global_avg_pool
  - {type: dense, name: fc, units: classes}
