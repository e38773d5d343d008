description: A shallow, wide ResNet for small images (after Page, 2018)
input: [32, 32, 3]
classes: 10
blocks:
  unit:
    args: {channels: null}
    layers: [{type: conv, channels: $channels}, batch_norm, relu]
layers:
  - {type: unit, channels: 64}
  - {type: unit, channels: 128}
  - max_pool
  - {type: residual, layers: [{type: unit, channels: 128, repeat: 2}]}
  - {type: unit, channels: 256}
  - max_pool
  - {type: unit, channels: 512}
  - max_pool
  - {type: residual, layers: [{type: unit, channels: 512, repeat: 2}]}
  - global_avg_pool
  - {type: dense, units: classes}
