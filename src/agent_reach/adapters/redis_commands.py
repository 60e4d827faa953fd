"""The Redis commands that a tool may list, and where each one's keys are.

A command is left out if it can reach a key that is not an argument (EVAL, SORT), another database (COPY, SELECT) or
the whole server, or if it leaves its connection in some state (MULTI, SUBSCRIBE, the blocking reads).
"""

import re
from typing import Literal

from agent_reach.adapters.http.urls import refused_argument

Keys = slice | Literal["counted", "stored", "pattern", "scan"]
_FIRST, _TWO, _ALL = slice(0, 1), slice(0, 2), slice(None)


def _table(*groups: tuple[Keys, str]) -> dict[str, Keys]:
    return {command: keys for keys, commands in groups for command in commands.split()}


READS = _table(
    (_FIRST, "GET GETRANGE STRLEN GETBIT BITCOUNT BITPOS TYPE TTL PTTL EXPIRETIME PEXPIRETIME"),
    (_FIRST, "HGET HMGET HGETALL HKEYS HVALS HLEN HEXISTS HSTRLEN HSCAN LRANGE LINDEX LLEN LPOS"),
    (_FIRST, "SMEMBERS SISMEMBER SMISMEMBER SCARD SSCAN XRANGE XREVRANGE XLEN GEOPOS GEODIST GEOHASH GEOSEARCH"),
    (_FIRST, "ZRANGE ZREVRANGE ZRANGEBYSCORE ZREVRANGEBYSCORE ZRANGEBYLEX ZREVRANGEBYLEX"),
    (_FIRST, "ZSCORE ZMSCORE ZRANK ZREVRANK ZCARD ZCOUNT ZLEXCOUNT ZSCAN"),
    (_ALL, "MGET EXISTS SINTER SUNION SDIFF PFCOUNT"),
    ("counted", "ZUNION ZINTER ZDIFF ZINTERCARD SINTERCARD"),
    ("pattern", "KEYS"),
    ("scan", "SCAN"),
)
COMMANDS = READS | _table(
    (_FIRST, "SET SETNX SETEX PSETEX GETSET GETDEL GETEX APPEND INCR INCRBY INCRBYFLOAT DECR DECRBY SETRANGE SETBIT"),
    (_FIRST, "EXPIRE PEXPIRE EXPIREAT PEXPIREAT PERSIST HSET HMSET HSETNX HDEL HINCRBY HINCRBYFLOAT"),
    (_FIRST, "LPUSH RPUSH LPUSHX RPUSHX LPOP RPOP LSET LREM LTRIM LINSERT SADD SREM SPOP XADD XDEL XTRIM GEOADD PFADD"),
    (_FIRST, "ZADD ZREM ZINCRBY ZPOPMIN ZPOPMAX ZREMRANGEBYRANK ZREMRANGEBYSCORE ZREMRANGEBYLEX"),
    (_TWO, "RENAME RENAMENX LMOVE RPOPLPUSH SMOVE ZRANGESTORE GEOSEARCHSTORE"),
    (_ALL, "DEL UNLINK SINTERSTORE SUNIONSTORE SDIFFSTORE PFMERGE"),
    (slice(0, None, 2), "MSET MSETNX"),
    ("stored", "ZUNIONSTORE ZINTERSTORE ZDIFFSTORE"),
)


def confined(command: str, arguments: list[bytes], prefix: bytes) -> list[bytes]:
    """The arguments with the prefix put before each key and pattern. Redis has no syntax that could undo that."""
    keys, result = COMMANDS[command], arguments[:]
    if not arguments:
        raise refused_argument(f"args: {command} needs at least one argument.")
    if isinstance(keys, slice):
        positions = list(range(len(arguments))[keys])
    elif keys == "counted":
        positions = _counted(arguments, 0)
    elif keys == "stored":
        positions = [0, *_counted(arguments, 1)]
    else:
        prefix = re.sub(rb"[\\*?\[\]]", rb"\\\g<0>", prefix)
        positions = [0]
        if keys == "scan":
            result[1:1] = b"MATCH", b"*"  # The last MATCH is the one that counts.
            positions = [at for at in range(2, len(result), 2) if result[at - 1].upper() == b"MATCH"]
            if any(option.upper() not in (b"MATCH", b"COUNT", b"TYPE") for option in result[1::2]):
                raise refused_argument("args: SCAN takes a cursor, then MATCH, COUNT or TYPE, each with a value.")
    for position in positions:
        result[position] = prefix + result[position]
    return result


def _counted(arguments: list[bytes], at: int) -> list[int]:
    count = arguments[at] if at < len(arguments) else b""
    if not re.fullmatch(rb"[1-9][0-9]{0,6}", count) or at + int(count) >= len(arguments):
        raise refused_argument(f"args[{at}]: give the number of keys that follow.")
    return list(range(at + 1, at + 1 + int(count)))
