"""The CPU's kernels for prediction, which run a chain of up to three convolutions in one launch.

    NHWC tensor --prologue--> dense --epilogue--> depthwise --epilogue--> 1x1 --epilogue--> NHWC tensor

Any of the three may be missing. All three are MobileNet's inverted bottleneck, and the two outer ones are
ConvNeXt's MLP. A chunk takes one block of pixels through the whole chain, so the wide feature maps in the
middle exist only in its scratch memory. Training cannot do this, because the backward pass reads those maps.

The filters are constants, so they are packed only once, and the packing may take its time.

`template` has the outer loops, and `blocking` divides the work among threads. `sources` and `epilogue` move
the data. `gemm` and `depthwise` compute, and `packing` prepares the filters.
"""
