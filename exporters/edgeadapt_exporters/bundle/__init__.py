"""Write bundles: file layout, stored samples, model files and atomic replacement."""
