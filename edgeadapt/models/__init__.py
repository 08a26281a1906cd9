"""The image classifier's `nn.Module`s, their inspection, and loading from every model format."""
