"""What a process that rpcfast starts needs to know of its parent's code."""

from typing import Any

from rpcfast._code import importer, namespaces, sources


def describe_parent() -> Any:
    """For `follow_parent`. It can be pickled."""
    return namespaces.main_globals().home, sources.catalog_for_child()


def follow_parent(description: Any, has_imported_script: bool, shares_disk: bool) -> None:
    """In a child, before it joins: its `__main__` becomes the mirror of its parent's."""
    home, catalog = description
    namespaces.mirror_in_main(home, has_imported_script)
    importer.follow_parent(catalog, shares_disk)
