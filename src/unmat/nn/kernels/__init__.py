"""The layers' device code."""
