"""mlx-lm's caches, and how each kind is saved, forked and rid of refused rows."""
