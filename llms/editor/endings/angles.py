"""Angle brackets, which pair up only in generics and tags. So they count only if one follows the cursor."""

import re

_PIECES = re.compile(r"[-=]>|[<>]=| < |[<>{}]")
_CLOSING_TAG = re.compile(r"</([\w.:-]+)")


def at_doubled_angle(before: str, reply: str, after: str) -> int | None:
    """In `Array<█>`, where the reply closes the bracket that the editor has closed."""
    if not after.lstrip().startswith(">"):
        return None
    opened, closed_after = _left_open(before), -min(depth for _, depth in _depths(after))
    if not 0 < closed_after <= opened:
        return None
    return next((at for at, depth in _depths(reply) if depth < closed_after - opened), None)


def needs_own_closer(reply: str, after: str) -> bool:
    """Whether the reply has opened what the text after the cursor would close, as `Vec<u8` has in `Option<█>`."""
    if tag := _CLOSING_TAG.match(after.lstrip()):
        return len(re.findall(rf"<{re.escape(tag[1])}\b(?![^<>]*/>)", reply)) > reply.count(tag[0])
    return after.lstrip().startswith(">") and _left_open(reply) > 0


def _left_open(code: str) -> int:
    depths = [depth for _, depth in _depths(code)]
    return depths[-1] - min(depths)


def _depths(code: str) -> list[tuple[int, int]]:
    """At the start, and after each angle bracket, with its position. In an attribute's braces `>` compares."""
    depths, braces = [(0, 0)], 0
    for piece in _PIECES.finditer(code):
        braces = max(0, braces + (piece[0] == "{") - (piece[0] == "}"))
        is_comparison = braces and code[piece.start() - 1] == " "
        if piece[0] in ("<", ">") and not is_comparison:
            depths.append((piece.start(), depths[-1][1] + (1 if piece[0] == "<" else -1)))
    return depths
