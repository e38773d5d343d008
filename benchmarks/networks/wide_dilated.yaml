description: A trunk that keeps its resolution by dilating, as segmentation networks do
input: [97, 129, 3]
classes: 7
blocks:
  unit:
    args: {dilation: 1, stride: 1}
    layers: [{type: conv, channels: 88, dilation: $dilation, stride: $stride}, batch_norm, relu]
layers:
  - {type: unit, stride: 2}
  - {type: unit, dilation: 2}
  - {type: unit, dilation: 6}
  - {type: unit, dilation: 12}
  - global_avg_pool
  - {type: dense, units: classes}
