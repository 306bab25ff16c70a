"""The loop, the optimiser, checkpoints and the run's folder. It knows no method by name."""
