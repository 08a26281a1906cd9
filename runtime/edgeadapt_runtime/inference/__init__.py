"""The `Classifier`, and batch prediction over files and streams."""
