"""Asks git what it ignores."""

import contextlib
import functools
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Self

# A repository's config can name a program to run when git reads the index. No command here reads it, but to be sure:
_GIT = ("git", "--no-pager", "-c", "core.fsmonitor=")
# After this time git is asked again anyway, since its config may name another file of rules.
_ANSWER_SECONDS = 10


class IgnoreRules:
    """What git ignores under `root`, in or outside a work tree. git reads each rule once, so open one for each pass.

    If the work tree around `root` ignores all of it, that tree's rules are set aside: the folder was asked for by name.
    """

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self._root, self._warn, self._exits = root, warn, contextlib.ExitStack()
        self._trees: dict[Path, _WorkTree] = {}
        self.outer_stamps: dict[Path, object] = {}
        """Of the files of rules, other than the .gitignore files under `root`, from before git first read each."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()

    def ignores(self, path: Path) -> bool:
        return self._tree_of(path.parent).ignores(path)

    def leave(self, folder: Path) -> None:
        """Ends the process of a work tree that starts at this folder, so that a folder of many keeps few running."""
        if (tree := self._trees.pop(folder, None)) and tree.top == folder:
            tree.close()

    def _tree_of(self, folder: Path) -> "_WorkTree":
        if folder not in self._trees:
            if folder == self._root:
                self._trees[folder] = self._outermost()
            else:
                outer = self._tree_of(folder.parent)
                is_own_tree = os.path.exists(folder / ".git") and not outer.ignores(folder)
                self._trees[folder] = (self._work_tree_at(folder) if is_own_tree else None) or outer
        return self._trees[folder]

    def _outermost(self) -> "_WorkTree":
        root = self._root
        above = stamps(each / ".gitignore" for each in root.parents)
        tree = next(filter(None, map(self._work_tree_at, (root, *root.parents))), None)
        if tree and (tree.top == root or not tree.ignores(root)):
            self.outer_stamps |= {file: above[file] for file in above if file.is_relative_to(tree.top)}
            return tree
        empty = Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="tabstop-git-")))
        _ask(empty, "init", "--bare", "--quiet", "--template=")
        return self._open(root, empty)

    def _work_tree_at(self, folder: Path) -> "_WorkTree | None":
        is_top = os.path.exists(folder / ".git") and _ask(folder / ".git", "rev-parse", "--git-dir")
        return self._open(folder, folder / ".git") if is_top else None

    def _open(self, top: Path, git_folder: Path) -> "_WorkTree":
        default = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")
        of_user = top / (_ask(git_folder, "config", "--path", "core.excludesFile") or default)
        of_clone = top / _ask(git_folder, "rev-parse", "--git-path", "info/exclude")
        self.outer_stamps = stamps((of_user, of_clone)) | self.outer_stamps
        self._exits.callback((tree := _WorkTree(top, git_folder, self._warn)).close)
        return tree


class IgnoredFiles:
    """Remembers whether git ignores each open file, until that file is replaced or a file of rules changes."""

    def __init__(self) -> None:
        self._question: tuple[Path, Path] | None = None
        self._rule_stamps: dict[Path, object] = {}
        self._reason: str | None = None
        self._expiry = 0.0

    def why_ignored(self, root: Path, path: Path, warn: Callable[[str], None]) -> str | None:
        """None for a file that git does not ignore. Without git, a file that any rule could reach counts as ignored."""
        is_known = (root, path) == self._question and time.monotonic() < self._expiry
        if is_known and stamps(self._rule_stamps) == self._rule_stamps:
            return self._reason
        rule_stamps = stamps(folder / name for folder in path.parents for name in (".gitignore", ".git"))
        if has_git():
            with IgnoreRules(root, warn) as rules:
                self._reason = "git ignores it" if rules.ignores(path) else None
            rule_stamps |= rules.outer_stamps
        else:
            self._reason = "git, which says what to leave out, is not installed" if any(rule_stamps.values()) else None
        self._question, self._rule_stamps, self._expiry = (root, path), rule_stamps, time.monotonic() + _ANSWER_SECONDS
        return self._reason


class _WorkTree:
    """One `git check-ignore`, which answers for one path after another."""

    def __init__(self, top: Path, git_folder: Path, warn: Callable[[str], None]) -> None:
        self.top, self._warn = top, warn
        question = ("check-ignore", "--no-index", "--stdin", "-z", "--verbose", "--non-matching")
        self._process = subprocess.Popen(
            [*_GIT, f"--git-dir={git_folder}", f"--work-tree={top}", *question],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",  # the folder itself may have gone
            env=_environment(),
        )

    def ignores(self, path: Path) -> bool:
        assert self._process.stdin
        assert self._process.stdout
        answer = b""  # the rule's file, line and pattern, and the path
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(os.fsencode(path) + b"\0")
            while answer.count(b"\0") < 4 and (more := self._process.stdout.read(4096)):
                answer += more
        if answer.count(b"\0") < 4:
            self._warn(f"git cannot tell what it ignores in {self.top}, so all is left out; `git status` may say why.")
            return True
        pattern = answer.split(b"\0")[2]
        return bool(pattern) and not pattern.startswith(b"!")

    def close(self) -> None:
        with self._process:
            self._process.kill()


def has_git() -> bool:
    return (program := shutil.which("git")) is not None and _runs(program)


@functools.cache
def _runs(program: str) -> bool:
    """Without its developer tools, macOS has a `git` that only offers to install them."""
    return subprocess.run([program, "--version"], stdin=subprocess.DEVNULL, capture_output=True).returncode == 0


def stamps(paths: Iterable[Path]) -> dict[Path, object]:
    return {path: stamp(path) for path in paths}


def stamp(path: Path) -> object:
    """Something that changes when the file does."""
    with contextlib.suppress(OSError):
        status = path.stat()
        return status.st_ctime_ns, status.st_size, status.st_ino
    return None


def _ask(git_folder: Path, *arguments: str) -> str:
    """Empty if git has no answer."""
    command = [*_GIT, f"--git-dir={git_folder}", *arguments]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=_environment(), check=False)
    return os.fsdecode(result.stdout).rstrip("\n") if result.returncode == 0 else ""


def _environment() -> dict[str, str]:
    """An editor that git started has variables that point at git's own work, and not at this folder."""
    kept = {name: value for name, value in os.environ.items() if name[:4] != "GIT_" or name.startswith("GIT_CONFIG")}
    return kept | {"GIT_FLUSH": "1"}
