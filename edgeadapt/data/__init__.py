"""From files to tensors: datasets, class names, transforms, samplers and duplicate detection."""
