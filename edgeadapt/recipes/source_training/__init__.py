"""The recipe of `train`: supervised training, optionally with an unlabeled target domain."""
