"""git's rules for what to ignore, as they hold in one folder."""

import contextlib
import functools
import re
from pathlib import Path
from typing import Self

import attrs
from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

_LAST_STARS = re.compile(r"(^!?|/)(\*\*?)(?=/? *$)")


@attrs.frozen
class IgnoreRules:
    files: tuple[tuple[str, str], ...] = ()
    """Each one's folder and text, outermost first."""

    @classmethod
    def at_root(cls, root: Path) -> Self:
        """With those of the work tree that holds `root`, unless they ignore all of it: it was asked for by name."""
        top = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
        rules = cls()._with(top, top / ".git" / "info" / "exclude").inside(top)
        for part in root.relative_to(top).parts:
            if rules.ignores(top := top / part, is_folder=True):
                return cls().inside(root)
            rules = rules.inside(top)
        return rules

    def inside(self, folder: Path) -> Self:
        return self._with(folder, folder / ".gitignore")

    def ignores(self, path: Path, is_folder: bool) -> bool:
        for folder, text in reversed(self.files):
            relative = str(path)[len(folder) :] + "/" * is_folder
            for pattern, is_ignored in reversed(_patterns(text)):
                # pathspec's own test would let a folder's pattern speak for all below it, where git asks again.
                if pattern.fullmatch(relative):
                    return is_ignored
        return False

    def _with(self, folder: Path, file: Path) -> Self:
        try:
            if file.is_symlink() or not file.is_file():
                return self
            text = file.read_text("utf-8-sig", errors="surrogateescape")
        except OSError:
            return self
        return type(self)((*self.files, (f"{str(folder).rstrip('/')}/", text)))


@functools.lru_cache(1024)
def _patterns(text: str) -> list[tuple[re.Pattern[str], bool]]:
    patterns = []
    for line in text.split("\n"):
        # These mean the same, and spare them a short cut whose expression matches only a part of a path.
        line = _LAST_STARS.sub(lambda stars: stars[1] + {"*": "?*", "**": "**/?*"}[stars[2]], line)
        with contextlib.suppress(ValueError, re.error):  # git passes over a line that makes no sense
            expression, is_ignored = GitIgnoreSpecPattern.pattern_to_regex(line)
            patterns += [(re.compile(expression), bool(is_ignored))] if expression else []
    return patterns
