"""Images in a prompt. Pillow and mlx-vlm are optional, and are imported at the first image."""
