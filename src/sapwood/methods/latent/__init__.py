"""Supervised training for latent visual reasoning, in the three stages of Monet (arXiv 2511.21395)."""
