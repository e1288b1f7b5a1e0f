"""Records → HTML, figures and CSV."""
