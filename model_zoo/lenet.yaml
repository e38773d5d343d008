description: LeNet as Caffe has it (LeCun et al., 1998)
input: [28, 28, 1]
classes: 10
layers:
  - {type: conv, channels: 20, kernel: 5, padding: 0}
  - relu
  - max_pool
  - {type: conv, channels: 50, kernel: 5, padding: 0}
  - relu
  - max_pool
  - {type: dense, units: 500}
  - relu
  - {type: dense, units: classes}
