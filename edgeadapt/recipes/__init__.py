"""Complete procedures, assembled from the algorithms in `edgeadapt.methods`.

pipeline: what `fit` does to a model: adapt, evaluate, fall back to the source, calibrate.
auto, lccs: the two values of `method`. `heuristics` sets how strongly `auto` adapts.
source_training: what `train` runs.
baselines: what `compare` runs.
"""
