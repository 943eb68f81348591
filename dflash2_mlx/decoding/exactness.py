"""What becomes of a request for an exact reply, where the model or the device cannot give one."""

from dataclasses import dataclass, replace

from ..errors import BadValue, warn
from .settings import Settings


@dataclass
class Exactness:
    fault: str | None = None  # why replies cannot be exact
    _has_warned: bool = False

    def granted(self, settings: Settings) -> Settings:
        """Refuses settings that ask by name. Those that only have a seed go on without."""
        if not (self.fault and settings.is_exact):
            return settings
        if settings.exact:
            raise BadValue("exact", f"cannot be honoured: {self.fault}. Drop it.")
        if not self._has_warned:
            self._has_warned = True
            warn(f"The same seed may give another text from run to run: {self.fault}.")
        return replace(settings, exact=False)
