"""The tested versions of MLX's packages. We use names of theirs that change between releases."""

from importlib import metadata

from packaging.requirements import Requirement

from .errors import DFlashError


def version_fault(*packages: str) -> str | None:
    """One line on those of `packages` that are not as this package requires, if there are any."""
    required = map(Requirement, metadata.requires("dflash2-mlx") or ())
    tested = {each.name: each.specifier for each in required}
    found, wanted = [], []
    for name in packages:
        try:
            installed = metadata.version(name)
        except metadata.PackageNotFoundError:
            found.append(f"{name} is not installed")
        else:
            if tested[name].contains(installed, prereleases=True):
                continue
            found.append(f"{name} {installed} is not a tested version")
        wanted.append(f"'{name}{tested[name]}'")
    return f"{', and '.join(found)}. Run: pip install {' '.join(wanted)}" if found else None


def check_versions(*packages: str) -> None:
    if fault := version_fault(*packages):
        raise DFlashError(fault)
