"""Running the graphs: over one cache, as CUDA graphs, and around user code."""
