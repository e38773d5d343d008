description: Long kernels along a signal of twelve leads
input: [1, 2500, 12]
classes: 5
blocks:
  unit:
    args: {channels: null}
    layers: [{type: conv, channels: $channels, kernel: [1, 17]}, batch_norm, relu, {type: max_pool, kernel: [1, 2]}]
layers:
  - {type: unit, channels: 48}
  - {type: unit, channels: 80}
  - {type: unit, channels: 112}
  - global_avg_pool
  - {type: dense, units: classes}
