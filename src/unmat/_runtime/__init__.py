"""How code reaches a device: backend choice, compilation, launches and op registration."""
