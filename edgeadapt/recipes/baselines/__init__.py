"""The methods that `compare` runs: few-shot baselines and test-time adaptation."""
