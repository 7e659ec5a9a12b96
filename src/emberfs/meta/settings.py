"""What a meta server can be told."""

from dataclasses import dataclass

from emberfs.errors import SetupError


@dataclass(frozen=True, slots=True)
class MetaSettings:
    session_seconds: float = 30.0
    """How long a client may be silent before its session ends."""
    grace_seconds: float = 2.0
    """The least time for which an unlinked file stays readable."""

    def __post_init__(self) -> None:
        if not 0 < self.session_seconds <= 3600:
            raise SetupError(
                f"a session cannot last {self.session_seconds:g} s; give above 0 and up to 3600"
            )
        if not 0 <= self.grace_seconds <= 3600:
            raise SetupError(f"the grace period cannot be {self.grace_seconds:g} s; give 0 to 3600")

    @property
    def renew_seconds(self) -> float:
        return min(2.0, self.session_seconds / 5)

    @property
    def tick_seconds(self) -> float:
        """How often the background loops look for work."""
        return self.renew_seconds / 2
