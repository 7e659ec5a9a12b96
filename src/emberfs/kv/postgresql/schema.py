"""The SQL: tables, the function that commits, and how its arguments are packed.

PostgreSQL's own SERIALIZABLE level cannot give the interface's semantics: it has no reads that are
exempt from conflicts, and aborts one of two blind writes to a row. So a transaction reads a
REPEATABLE READ snapshot and commits as `kv/optimistic.py` describes. The commit is one statement,
so the writers' lock is not held while the server waits for a client.
"""

from collections.abc import Iterable, Sequence
from enum import IntEnum
from hashlib import sha256
from struct import Struct

FORMAT = 1
COMMIT_SECONDS = 10

_BYTEA_OID = 17
_ARRAY = Struct(">iiiii")
"""Dimensions, whether any element is NULL, the elements' type, their count, the first index."""
_NULL = (-1).to_bytes(4, signed=True)


class Kind(IntEnum):
    """What a step of a commit does with its key and its operand."""

    CHECK = 0
    """The operand is the SHA-256 of the value that was read; NULL if there was none."""
    CHECK_RANGE = 1
    """The operand is that of `range_check`."""
    SET = 2
    CLEAR = 3
    CLEAR_RANGE = 4
    ADD = 5
    MAX = 6
    END = 7
    """Of one transaction. Its checks come before its writes."""


Step = tuple[Kind, bytes, bytes | None]

# The defaults of the server, the database and the role are all overridden. Plans are fixed,
# because they are made once per connection, often while the table is still empty.
SETTINGS = f"""
SELECT set_config('synchronous_commit', CASE current_setting('synchronous_commit')
    WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, false);
SET default_transaction_isolation = 'read committed';
SET search_path = pg_catalog;
SET statement_timeout = '{COMMIT_SECONDS}s';
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = '{COMMIT_SECONDS}s';
SET tcp_keepalives_idle = 10;
SET tcp_keepalives_interval = 5;
SET tcp_keepalives_count = 3;
SET plan_cache_mode = force_generic_plan;
SET enable_seqscan = off;
SET enable_bitmapscan = off;
SET jit = off;
"""

_COUNTER_FUNCTIONS = """
CREATE FUNCTION emberfs.decode_counter(value bytea) RETURNS numeric
LANGUAGE plpgsql IMMUTABLE AS $body$
DECLARE
    number numeric := 0;
BEGIN
    FOR place IN REVERSE least(coalesce(length(value), 0), 8) - 1..0 LOOP
        number := number * 256 + get_byte(value, place);
    END LOOP;
    RETURN number;
END $body$;

CREATE FUNCTION emberfs.encode_counter(number numeric) RETURNS bytea
LANGUAGE plpgsql IMMUTABLE AS $body$
DECLARE
    value bytea := int8send(0);
BEGIN
    FOR place IN 0..7 LOOP
        value := set_byte(value, place, mod(number, 256)::int);
        number := div(number, 256);
    END LOOP;
    RETURN value;
END $body$;
"""

# At READ COMMITTED each statement of a volatile function has a fresh snapshot, so those after the
# lock see every earlier commit. `outcomes` has a byte per transaction, or is NULL if the caller's
# epoch is not the current one: then nothing was done.
_COMMIT_FUNCTION = f"""
CREATE FUNCTION emberfs.commit(
    store bytea, known_epoch bigint, next_epoch bigint, kinds bytea, keys bytea[], operands bytea[],
    OUT current_epoch bigint, OUT outcomes bytea
) LANGUAGE plpgsql VOLATILE AS $body$
DECLARE
    step record;
    stored bytea;
    valid boolean := true;
BEGIN
    LOOP
        SELECT epoch INTO current_epoch FROM emberfs.stores WHERE prefix = store FOR UPDATE;
        EXIT WHEN FOUND;
        INSERT INTO emberfs.stores VALUES (store, 0) ON CONFLICT DO NOTHING;
    END LOOP;
    IF current_epoch <> known_epoch THEN
        RETURN;
    ELSIF next_epoch <> known_epoch THEN
        UPDATE emberfs.stores SET epoch = next_epoch WHERE prefix = store;
        current_epoch := next_epoch;
    END IF;

    outcomes := '';
    FOR step IN
        SELECT get_byte(kinds, place::int - 1) AS kind, store || key AS key, operand
        FROM unnest(keys, operands) WITH ORDINALITY AS steps (key, operand, place) ORDER BY place
    LOOP
        IF step.kind = {Kind.END} THEN
            outcomes := outcomes || set_byte('0', 0, valid::int);
            valid := true;
        ELSIF NOT valid THEN
            CONTINUE;
        ELSIF step.kind = {Kind.CHECK} THEN
            SELECT sha256(value) INTO stored FROM emberfs.kv WHERE key = step.key;
            valid := stored IS NOT DISTINCT FROM step.operand;
        ELSIF step.kind = {Kind.CHECK_RANGE} THEN
            SELECT string_agg(sha256(key) || sha256(value), '' ORDER BY key) INTO stored FROM (
                SELECT key, value FROM emberfs.kv
                WHERE key >= step.key AND key < store || substr(step.operand, 35) ORDER BY key
                LIMIT get_byte(step.operand, 32) * 256 + get_byte(step.operand, 33) + 1
            ) AS present;
            valid := sha256(coalesce(stored, '')) = substr(step.operand, 1, 32);
        ELSIF step.kind = {Kind.CLEAR} THEN
            DELETE FROM emberfs.kv WHERE key = step.key;
        ELSIF step.kind = {Kind.CLEAR_RANGE} THEN
            DELETE FROM emberfs.kv WHERE key >= step.key AND key < store || step.operand;
        ELSE
            IF step.kind <> {Kind.SET} THEN
                SELECT value INTO stored FROM emberfs.kv WHERE key = step.key;
                step.operand := emberfs.encode_counter(CASE step.kind
                    WHEN {Kind.ADD}
                    THEN emberfs.decode_counter(stored) + emberfs.decode_counter(step.operand)
                    ELSE greatest(
                        emberfs.decode_counter(stored), emberfs.decode_counter(step.operand))
                END);
            END IF;
            INSERT INTO emberfs.kv VALUES (step.key, step.operand)
            ON CONFLICT (key) DO UPDATE SET value = excluded.value;
        END IF;
    END LOOP;
END $body$;
"""

_EXISTS = "EXISTS (SELECT FROM pg_tables WHERE schemaname = 'emberfs' AND tablename = 'format')"

# IF NOT EXISTS is not safe against a concurrent creation, hence the lock. An administrator may
# have made the schema, for a role that cannot.
CREATE = f"""
DO $create$ BEGIN
    IF {_EXISTS} THEN RETURN; END IF;
    PERFORM pg_advisory_xact_lock({int.from_bytes(b"emberfs")});
    IF {_EXISTS} THEN RETURN; END IF;
    IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = 'emberfs') THEN
        CREATE SCHEMA emberfs;
    END IF;
    CREATE TABLE emberfs.format AS SELECT {FORMAT} AS version;
    CREATE TABLE emberfs.stores (prefix bytea PRIMARY KEY, epoch bigint NOT NULL);
    CREATE TABLE emberfs.kv (key bytea PRIMARY KEY, value bytea NOT NULL)
        WITH (fillfactor = 80, autovacuum_vacuum_scale_factor = 0.02);
    {_COUNTER_FUNCTIONS}
    {_COMMIT_FUNCTION}
END $create$
"""

DESCRIBE = "SELECT max(version), current_setting('fsync') FROM emberfs.format"

PREPARE = """
PREPARE get (bytea) AS SELECT key, value FROM emberfs.kv WHERE key = $1;
PREPARE get_many (bytea[]) AS SELECT key, value FROM emberfs.kv WHERE key = ANY ($1);
PREPARE get_range (bytea, bytea, bigint) AS
    SELECT key, value FROM emberfs.kv WHERE key >= $1 AND key < $2 ORDER BY key LIMIT $3;
PREPARE commit_group (bytea, bigint, bigint, bytea, bytea[], bytea[]) AS
    SELECT * FROM emberfs.commit($1, $2, $3, $4, $5, $6);
"""


def range_check(prefix: bytes, end: bytes, rows: Sequence[tuple[bytes, bytes]]) -> bytes:
    """A digest of the rows (32 bytes), their number (2), and the range's end."""
    digest = sha256()
    for key, value in rows:
        digest.update(sha256(prefix + key).digest() + sha256(value).digest())
    return digest.digest() + len(rows).to_bytes(2) + end


def pack_array(elements: Iterable[bytes | None]) -> bytes:
    """A bytea[] in the protocol's binary format."""
    parts = [_NULL if each is None else len(each).to_bytes(4) + each for each in elements]
    return _ARRAY.pack(1, _NULL in parts, _BYTEA_OID, len(parts), 1) + b"".join(parts)
