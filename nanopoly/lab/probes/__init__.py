"""The experiments that probe.py makes on a trained model."""
