"""What only the experiments use: tables, plots, probes and drawings. It offers no names."""
