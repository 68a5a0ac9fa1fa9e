"""Full-duplex speech models."""
