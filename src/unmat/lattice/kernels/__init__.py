"""CUDA kernels of the lattice codes."""
