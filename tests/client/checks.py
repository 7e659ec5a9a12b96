import pytest


def raises(kind, call, *arguments, **options):
    """pytest.raises for a single call, so that a list of refusals reads as one."""
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    return caught
