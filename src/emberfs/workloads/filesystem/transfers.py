"""Which source becomes which target, when files are moved or copied."""

from collections import Counter
from collections.abc import Iterable, Sequence


def refuse_losses(pairs: Sequence[tuple[str, str]]) -> None:
    """For (source, target) on one file system, which are carried out in order."""
    refuse_shared(target for _, target in pairs)
    replaced = set()
    for source, target in pairs:
        if source in replaced:
            raise ValueError(
                f"{source!r} would be replaced before its own turn; list it earlier, or go by "
                "way of another name"
            )
        replaced.add(target)


def refuse_shared(targets: Iterable[str]) -> None:
    for target, count in Counter(targets).items():
        if count > 1:
            raise ValueError(f"{count} files would become {target!r}; give each its own name")
