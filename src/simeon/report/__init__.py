"""Turn the records of runs and sweeps into pages, figures and CSV files."""
