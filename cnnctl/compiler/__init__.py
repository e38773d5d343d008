"""The passes from a graph to a step that can be replayed: gradients, fusion, algorithms, memory."""
