"""Generate pseudo-labels for unlabeled target images.

There are two pseudo-labelers, tuned separately.

With a labeled support set, for `fit --unlabelled`:
    embeddings: load the frames, and run the source model and the teacher on them.
    few_shot: generate the pseudo-labels (`PseudoLabeler`).
    training_set: combine the support set and the pseudo-labeled frames for self-training.

Without target labels, for `train --target`:
    teacher_probe: turn the teacher into a classifier with a linear probe.
    unsupervised: generate the pseudo-labels (`TargetPseudoLabels.update`).
"""
