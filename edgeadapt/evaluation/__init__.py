"""Classification metrics, cross-validation, significance tests, error analysis and the verdict."""
