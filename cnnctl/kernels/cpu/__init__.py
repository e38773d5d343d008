"""Loop templates for CPUs.

Every convolution works on one box of pixels at a time, in three phases. It *stages* its operand into
scratch memory, evaluating the absorbed formula and adding the padding; its *core* computes from scratch to
scratch, with no edge to check; and it *drains* the result through the epilogue. Algorithms differ only in
their core, so all of them fuse alike.
"""
