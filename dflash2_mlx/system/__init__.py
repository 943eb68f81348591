"""The machine around us: its BLAS, memory, signals and files, and the model hub."""
