"""Colours and widths in the terminal."""

from rich.cells import cell_len, set_cell_size

STYLES = {
    "critical": "bold red",
    "warning": "bold yellow",
    "recovered": "yellow",
    "info": "cyan",
    "healthy": "bold green",
    "unknown": "bold",
}


def clipped(text: str, width: int, pad: bool = False) -> str:
    """At most this wide; with ``pad``, exactly."""
    if cell_len(text) > width:
        return set_cell_size(text, width - 3) + "..."
    return set_cell_size(text, width) if pad else text
