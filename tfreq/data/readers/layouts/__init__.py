"""Table layouts other than one event per row: nested lists and pre-joined examples."""
