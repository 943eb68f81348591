"""What the package raises and warns of."""

import warnings


class DFlashError(ValueError):
    """Bad input: a file, an option or a pair of models. The message names cause and remedy."""


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
