"""Keeps an index in step with a folder on disk."""

import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable
from pathlib import Path

import attrs
import watchfiles

from configs.errors import InvalidValueError
from configs.strict import decode_text
from llms.editor.repository import screening
from llms.editor.repository.ignoring import IgnoreRules, stamp, stamps
from llms.editor.repository.index import Index

logging.getLogger("watchfiles").setLevel(logging.ERROR)  # it would log each change

MOST_FOLDERS = 20_000
_POLL_SECONDS = 1


@attrs.frozen
class _Listing:
    rules: tuple[object, ...] = ()
    """What shows that the folder's own ignore rules have changed."""
    files: dict[str, object] = attrs.field(factory=dict)
    """What shows that a file has changed, by its name."""
    folders: frozenset[str] = frozenset()


class FolderReader:
    """Keeps an index in step with a folder, following no link. `run` needs its own thread, and ends on `stopped`."""

    def __init__(self, root: Path, index: Index, warn: Callable[[str], None]) -> None:
        self.root, self._index, self._warn = root, index, functools.cache(warn)  # each warning once
        self.has_read_all, self.stopped = threading.Event(), threading.Event()
        self._listings: dict[Path, _Listing] = {}
        self._outer_rules: dict[Path, object] = {}

    def run(self) -> None:
        try:
            while not self.stopped.is_set():
                self._read({self.root}, is_deep=True)
                self.has_read_all.set()
                try:
                    self._watch()
                except (OSError, RuntimeError):  # a folder has gone, or the system allows no more watches
                    self.stopped.wait(_POLL_SECONDS)
        finally:
            self.has_read_all.set()

    def read_file(self, path: Path) -> None:
        text = None
        with contextlib.suppress(OSError, InvalidValueError), open(path, "rb", opener=_open_unless_link) as file:
            if len(data := file.read(screening.LARGEST_FILE + 1)) <= screening.LARGEST_FILE:
                text = decode_text(data, path.name)
        self._index.put(self._name(path), text)

    def _watch(self) -> None:
        """Returns when there are other folders to watch. Each is watched alone, so that ignored ones cost nothing."""
        watched = set(self._listings)
        batches = watchfiles.watch(
            *watched,
            watch_filter=None,
            recursive=False,
            debounce=300,
            rust_timeout=300,
            yield_on_timeout=True,
            stop_event=self.stopped,
        )
        for count, changes in enumerate(batches):
            paths = {Path(path) for _, path in changes}
            # The first pass is for whatever changed before the watch began.
            if count == 0 or stamps(self._outer_rules) != self._outer_rules:
                self._read({self.root}, is_deep=True)
            elif changed := {path.parent for path in paths if _may_matter(path)}:
                self._read(changed, is_deep=False)
            if paths & watched or self._listings.keys() != watched:
                return

    def _read(self, folders: set[Path], is_deep: bool) -> None:
        with IgnoreRules(self.root, self._warn) as rules:
            for folder in sorted(folders):
                if folder == self.root or folder in self._listings:
                    self._read_folder(folder, is_deep, rules)
            self._drop_ignored_buffers(rules)
        self._outer_rules = rules.outer_stamps | ({} if is_deep else self._outer_rules)
        self._index.publish()

    def _drop_ignored_buffers(self, rules: IgnoreRules) -> None:
        for name in self._index.open_paths:
            if not admits(self.root, self.root / name, rules):
                self._index.close(name)
                self._index.put(name, None)

    def _read_folder(self, folder: Path, is_deep: bool, rules: IgnoreRules) -> None:
        old = self._listings.get(folder, _Listing())
        new = self._listings[folder] = self._list(folder, rules)
        self._forget(folder, old, new)
        for name in new.files:
            if old.files.get(name) != new.files[name] and not self.stopped.is_set():
                self.read_file(folder / name)
        for inner in (folder / name for name in sorted(new.folders) if not self.stopped.is_set()):
            is_new = inner not in self._listings
            if is_new and len(self._listings) >= MOST_FOLDERS:
                self._index.report_full(f"{MOST_FOLDERS:,} folders")
            elif is_new or is_deep or new.rules != old.rules:
                self._read_folder(inner, is_deep or new.rules != old.rules, rules)
        rules.leave(folder)

    def _list(self, folder: Path, rules: IgnoreRules) -> _Listing:
        own_rules = stamp(folder / ".gitignore"), os.path.exists(folder / ".git")
        files, folders = list[Path](), set[str]()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                path = Path(entry.path)
                if entry.is_dir(follow_symlinks=False):
                    if screening.is_source_folder(entry.name) and not rules.ignores(path):
                        folders.add(entry.name)
                elif entry.is_file(follow_symlinks=False) and admits(self.root, path, rules):
                    files.append(path)
        return _Listing(own_rules, {path.name: stamp(path) for path in files}, frozenset(folders))

    def _forget(self, folder: Path, old: _Listing, new: _Listing) -> None:
        for name in old.files.keys() - new.files.keys():
            self._index.put(self._name(folder / name), None)
        for name in old.folders - new.folders:
            self._forget(folder / name, self._listings.pop(folder / name, _Listing()), _Listing())

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


def admits(root: Path, path: Path, rules: IgnoreRules) -> bool:
    """Whether the index of `root` takes a file at this path, if its text is source too."""
    is_own = all(map(screening.is_source_folder, path.parent.parts[len(root.parts) :]))
    is_named_well = screening.is_source_name(path.name) and not screening.is_secret_path(path, root)
    return is_own and is_named_well and not rules.ignores(path)


def _may_matter(path: Path) -> bool:
    return path.name == ".gitignore" or screening.is_source_name(path.name) or os.path.isdir(path)


def _open_unless_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
