"""Load source models and teachers from names, directories, checkpoints and bundles; save them."""
