"""Writing text on the host, a token at a time: one loop over any model that gives logits."""
