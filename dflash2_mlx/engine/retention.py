"""What a client has said about keeping its conversation."""

from collections.abc import Callable, Iterable

from .disk.folder import Name

Remover = Callable[[set[Name]], None]  # returns once the files are gone


class Retention:
    """One is shared by the turns of a stored conversation; any other request has its own.

    Any thread may use it, as its flags are only ever set and its files only added to.
    """

    def __init__(self) -> None:
        self.is_off_disk = self.is_deleted = False
        self._files: dict[Remover, set[Name]] = {}
        self._followers: set[Retention] = set()

    @property
    def may_be_written(self) -> bool:
        return not (self.is_off_disk or self.is_deleted)

    def add_files(self, names: Iterable[Name], remover: Remover) -> None:
        """Notes files that hold the conversation. Call it before they are written."""
        self._files.setdefault(remover, set()).update(names)

    def follow(self, other: "Retention") -> None:
        """This conversation holds text of the other, so it is kept no longer than that."""
        other._followers.add(self)
        if not other.may_be_written:
            self.is_off_disk = True

    def delete(self) -> None:
        """Removes its files and its followers', and waits for that. Memory lets go before the next
        job starts."""
        waiting, done = {self}, set()
        while waiting:
            done.add(each := waiting.pop())
            each.is_deleted = True
            for remove, names in list(each._files.items()):
                remove(names)
            waiting |= each._followers - done
