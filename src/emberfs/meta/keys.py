"""The whole key layout. It is a stored format: change it only together with schema.FORMAT.

Numbers in keys are big-endian, so that they sort. b"M" belongs to the manager.
"""

from struct import Struct

from emberfs.kv.interface import Transaction, prefix_range

ROOT = 1

FORMAT = b"#format"
STORE = b"#store"
CLUSTER = b"#cluster"
NEXT_INODE = b"#inode"
NEXT_SESSION = b"#session"
SESSION_COUNT = b"#sessions"
FENCE_VERSION = b"#fence"
ROUND = b"#round"
PROBE = b"#probe"
DUMPED_BELOW = b"#dumped"
UNCHECKED = b"#unchecked"
ANY_LOST = b"#lost"
DUMP = b"!dump"

PASSING = b"!Mfhklnrsu"
"""The first bytes of what a dump leaves out: marks, sessions, locks and old values."""

_ONE = Struct(">cQ")
_TWO = Struct(">cQQ")
_ENTRY = Struct(">QB")
_TYPE_SHIFT = 12
_LOCKS = Struct(">cQ?B")
_NUMBER = Struct(">Q")
_QUEUE = 3

Bounds = tuple[bytes, bytes]


def inode(number: int) -> bytes:
    """An InodeRecord."""
    return _ONE.pack(b"i", number)


def directory_time(number: int) -> bytes:
    """When its entries last changed, if that was after its record did. Written blindly."""
    return _ONE.pack(b"i", number) + b"t"


def subdirectory_count(number: int) -> bytes:
    return _ONE.pack(b"i", number) + b"n"


def entry(directory: int, name: bytes) -> bytes:
    """An inode number and type."""
    return _ONE.pack(b"e", directory) + name


def subdirectory(directory: int, name: bytes) -> bytes:
    """A second copy of the entries that are directories, to walk a tree without its files."""
    return _ONE.pack(b"d", directory) + name


def inode_count(number: int) -> bytes:
    """One of 64 counters. Servers number inodes from different blocks, so they seldom share one."""
    return b"c" + bytes([number >> 12 & 63])


def xattr(number: int, name: bytes) -> bytes:
    """Its value."""
    return _ONE.pack(b"a", number) + name


def locks(number: int, flock: bool, mode: int) -> bytes:
    """A prefix: the Locks that are held."""
    return _LOCKS.pack(b"l", number, flock, mode)


def owned_locks(number: int, flock: bool, mode: int, session_: int, owner: int) -> bytes:
    """A prefix, which `numbered` completes with the Lock's start."""
    return numbered(locks(number, flock, mode), session_, owner)


def lock_queue(number: int, flock: bool) -> bytes:
    """A prefix, which `numbered` completes with a waiting Lock's place, session and number."""
    return locks(number, flock, _QUEUE)


def lock_count(number: int) -> bytes:
    """How many are held or waited for."""
    return _ONE.pack(b"l", number) + b"n"


def lock_version(number: int) -> bytes:
    """Raised by every change, for the servers that watch."""
    return _ONE.pack(b"l", number) + b"v"


def session_lock(session_: int, lock_key: bytes) -> bytes:
    """Leads from a session to a Lock that it holds or waits for."""
    return _ONE.pack(b"k", session_) + lock_key


def numbered(prefix: bytes, *numbers: int) -> bytes:
    return prefix + b"".join(map(_NUMBER.pack, numbers))


def detached(directory: int) -> bytes:
    """A removed directory that still has entries."""
    return _ONE.pack(b"x", directory)


def orphan(round_: int, number: int) -> bytes:
    """An inode without a name, which a client may still hold."""
    return _TWO.pack(b"o", round_, number)


def garbage(content: int) -> bytes:
    """A Content whose inode is gone and whose chunks are not yet."""
    return _ONE.pack(b"g", content)


def truncating(number: int) -> bytes:
    """An inode with a Truncation."""
    return _ONE.pack(b"t", number)


def session(number: int) -> bytes:
    """A SessionRecord."""
    return _ONE.pack(b"s", number)


def renewal(session_: int) -> bytes:
    """A RenewalRecord."""
    return _ONE.pack(b"n", session_)


def held(session_: int, part: int) -> bytes:
    """Packed inode numbers."""
    return _TWO.pack(b"h", session_, part)


def result(session_: int, request_id: int) -> bytes:
    """A ResultRecord."""
    return _TWO.pack(b"r", session_, request_id)


def floor(session_: int, finished_below: int) -> bytes:
    """The session's one mark below which requests are refused.

    The number is in the key, so that a mutation conflicts only with a mark that passes it.
    """
    return _TWO.pack(b"f", session_, finished_below)


def old_value(dump: int, key: bytes) -> bytes:
    """What a row was when that dump began."""
    return _ONE.pack(b"u", dump) + key


def is_lasting(key: bytes) -> bool:
    return key[0] not in PASSING


OLD_VALUES = prefix_range(b"u")
INODES = prefix_range(b"i")
INODE_COUNTS = prefix_range(b"c")
XATTRS = prefix_range(b"a")
LOCKS = prefix_range(b"l")
ENTRIES = prefix_range(b"e")
SUBDIRECTORIES = prefix_range(b"d")
DETACHED = prefix_range(b"x")
ORPHANS = prefix_range(b"o")
GARBAGE = prefix_range(b"g")
TRUNCATING = prefix_range(b"t")
SESSIONS = prefix_range(b"s")
RENEWALS = prefix_range(b"n")
HELD = prefix_range(b"h")


def siblings(key: bytes) -> Bounds:
    """All the keys of the same kind and first number."""
    return prefix_range(key[: _ONE.size])


def siblings_after(key: bytes) -> Bounds:
    return key + b"\0", siblings(key)[1]


def first_number(key: bytes) -> int:
    return int.from_bytes(key[1 : _ONE.size], "big")


def second_number(key: bytes) -> int:
    return int.from_bytes(key[_ONE.size : _TWO.size], "big")


def name_in(key: bytes) -> bytes:
    return key[_ONE.size :]


def pack_entry(number: int, file_type: int) -> bytes:
    return _ENTRY.pack(number, file_type >> _TYPE_SHIFT)


def entry_number(value: bytes) -> int:
    number: int = _ENTRY.unpack(value)[0]
    return number


def unpack_entry(value: bytes) -> tuple[int, int]:
    number, file_type = _ENTRY.unpack(value)
    return number, file_type << _TYPE_SHIFT


async def scan(
    transaction: Transaction, bounds: Bounds, *, snapshot: bool = True
) -> list[tuple[bytes, bytes]]:
    """Reads all of a range whose size is bounded by other means."""
    begin, end = bounds
    page_rows = 4096
    rows: list[tuple[bytes, bytes]] = []
    while True:
        page = await transaction.range(begin, end, limit=page_rows, snapshot=snapshot)
        rows += page
        if len(page) < page_rows:
            return rows
        begin = page[-1][0] + b"\0"
