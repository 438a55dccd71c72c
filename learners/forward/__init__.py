"""The forward pass: packing, attention and log-probs."""
