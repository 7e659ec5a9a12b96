"""Changed copies of messages, for code that treats them as values."""

from typing import TypeVar

from google.protobuf.message import Message

MessageT = TypeVar("MessageT", bound=Message)


def changed(message: MessageT, **scalars: object) -> MessageT:
    copy = type(message)()
    copy.CopyFrom(message)
    for name, value in scalars.items():
        setattr(copy, name, value)
    return copy
