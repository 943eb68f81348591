"""Metal kernels, each beside its launcher and its twin in plain MLX ops."""
