"""Override the hyperparameters of a method or recipe for one test."""

import dataclasses


def override_hyperparameters(monkeypatch, module, **values):
    """Replace these fields of `module.HYPERPARAMETERS`. An unknown field is a `TypeError`."""
    overridden = dataclasses.replace(module.HYPERPARAMETERS, **values)
    monkeypatch.setattr(module, "HYPERPARAMETERS", overridden)
