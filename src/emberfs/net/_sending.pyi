from emberfs.net.rpc import FilePart, Part

def send_some(socket: int, parts: list[Part], file_part: type[FilePart]) -> tuple[int, int]:
    """How many parts went out whole, and how much of the next. None may be empty."""
