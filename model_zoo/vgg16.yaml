description: VGG-16 (Simonyan and Zisserman, 2014)
input: [224, 224, 3]
classes: 1000
blocks:
  unit:  # so deep a network without normalisation needs an initialisation that keeps the variance
    args: {channels: null}
    layers:
      - {type: conv, channels: $channels, init: {type: kaiming_normal, mode: fan_out}, bias_init: constant}
      - relu
  stage:
    args: {channels: null, depth: null}
    layers: [{type: unit, channels: $channels, repeat: $depth}, max_pool]
  hidden:
    layers: [{type: dense, units: 4096}, relu, dropout]
layers:
  - {type: stage, channels: 64, depth: 2}
  - {type: stage, channels: 128, depth: 2}
  - {type: stage, channels: 256, depth: 3}
  - {type: stage, channels: 512, depth: 3, repeat: 2}
  - {type: hidden, repeat: 2}
  - {type: dense, units: classes}
