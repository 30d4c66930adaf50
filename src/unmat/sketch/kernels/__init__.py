"""The sketches' device code."""
