"""A small repository in which one file needs what another defines."""

SHAPES = """\
import math


def area_of_ring(inner_radius, outer_radius):
    return math.pi * (outer_radius**2 - inner_radius**2)
"""
DEFINITION = "def area_of_ring(inner_radius, outer_radius):"
IMPORT = "from shapes import area_of_ring\n\n"


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder
