"""The fusion networks, the text encoder and the full model."""
