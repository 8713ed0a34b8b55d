"""Lets a model ask which of its sites are about to be intervened on."""

from pyro.poutine.runtime import effectful

__all__ = ["intervened_names"]


@effectful(type="intervened_names")
def _collect(names: list[str]) -> list[str]:
    """Each enclosing `do` adds its names to the list as the message passes."""
    return names


def intervened_names() -> list[str]:
    """Return the names that the enclosing `do` handlers intervene on."""
    return _collect([])
