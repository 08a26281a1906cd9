"""The labeling web application that `edgeadapt label` serves."""
