"""What the package raises and warns of."""

import warnings


class DFlashError(ValueError):
    """Bad input: a file, an option or a pair of models. The message names cause and remedy."""


class BadValue(DFlashError):
    """A value that an option or a key cannot have. A command names its own flag instead."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name} {self.problem}"


class UnusableMedia(DFlashError):
    """An attachment that the model cannot be given."""

    def __init__(self, media: str, message: str) -> None:
        super().__init__(message)
        self.media = media  # "image", "file", "audio" or "video"


class RankFailure(RuntimeError):
    """One of several ranks has died, stalled or failed. The message names it, and all will exit."""


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
