"""What a sequence starts from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    save_points: tuple[int, ...] = ()  # lengths at which later prompts may part from it, rising

    @property
    def key(self) -> list[int]:
        """What the prefix cache matches: one 64-bit number for each token."""
        return self.tokens
