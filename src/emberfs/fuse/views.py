"""Shows a directory that another client has moved to the kernel as a new one.

The kernel keeps one name for each directory, and moves it when a lookup finds the directory under
another parent. That takes a lock which any rename between directories holds, so the lookup could
fail with ESTALE. Under each parent a directory therefore has a *view* of its own. To the kernel
these are different directories with the same `st_ino`.
"""

import itertools
from collections import Counter, OrderedDict

MAX_NAMES = 65_536
"""Beyond it the oldest is forgotten, and the kernel moves that directory's name itself."""
MAX_VIEW = 0xFFFF

Parent = tuple[int, int]
"""A directory and its view."""
Place = tuple[Parent, bytes]


class Views:
    def __init__(self) -> None:
        self._names: OrderedDict[tuple[Parent, int], tuple[bytes, int]] = OrderedDict()
        """For a parent and a directory, the name and the view."""
        self._directories: dict[Place, int] = {}
        self._counts: Counter[int] = Counter()
        self._moves = itertools.count()

    def found(self, directory: int, place: Place) -> int:
        """Returns the view under which the kernel is to know the directory there."""
        key = place[0], directory
        known = self._names.get(key)
        if known and known[0] == place[1] and self._directories.get(place) == directory:
            self._names.move_to_end(key)
            return known[1]
        view = self._forget(*key)
        if view is None:
            view = next(self._moves) % MAX_VIEW + 1 if self._counts[directory] else 0
        self._note(directory, place, view)
        return view

    def vacated(self, place: Place) -> None:
        """No directory is there any more, though the kernel may hold on to the one that was."""
        self._directories.pop(place, None)

    def renamed(self, source: Place, target: Place, *, exchange: bool) -> None:
        """By this mount, so the kernel moves the names itself, and their views go along."""
        moved, displaced = (self._directories.pop(place, 0) for place in (source, target))
        moves = [(moved, source, target), *[(displaced, target, source)] * exchange]
        for directory, old, new in moves:
            if (view := self._forget(old[0], directory)) is not None:
                self._forget(new[0], directory)
                self._note(directory, new, view)

    def _note(self, directory: int, place: Place, view: int) -> None:
        parent, name = place
        self._names[parent, directory] = name, view
        self._directories[place] = directory
        self._counts[directory] += 1
        if len(self._names) > MAX_NAMES:
            self._forget(*next(iter(self._names)))

    def _forget(self, parent: Parent, directory: int) -> int | None:
        """Returns the view that it had."""
        if (parent, directory) not in self._names:
            return None
        name, view = self._names.pop((parent, directory))
        if self._directories.get((parent, name)) == directory:
            del self._directories[parent, name]
        self._counts[directory] -= 1
        if not self._counts[directory]:
            del self._counts[directory]
        return view
