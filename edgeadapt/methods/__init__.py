"""Adaptation and training algorithms, one per module. `edgeadapt.recipes` combines them.

Pseudo-labels are generated in `pseudo_labeling/`. A module with tuned values keeps them in a frozen
dataclass, whose instance is the module's `HYPERPARAMETERS`.
"""
