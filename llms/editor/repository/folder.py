"""Keeps an index in step with a folder on disk."""

import contextlib
import logging
import os
import threading
from pathlib import Path

import attrs
import watchfiles

from configs.errors import InvalidValueError
from configs.strict import decode_text
from llms.editor.repository import screening
from llms.editor.repository.ignoring import IgnoreRules
from llms.editor.repository.index import Index

logging.getLogger("watchfiles").setLevel(logging.ERROR)  # it would log each change

MOST_FOLDERS = 20_000
_POLL_SECONDS = 1


@attrs.frozen
class _Listing:
    rules: IgnoreRules | None = None
    files: dict[str, tuple[int, ...]] = attrs.field(factory=dict)
    """What shows that a file has changed, by its name."""
    folders: frozenset[str] = frozenset()


class FolderReader:
    """It follows no link. `run` is for a thread of its own, and ends once `stopped` is set."""

    def __init__(self, root: Path, index: Index) -> None:
        self.root, self._index = root, index
        self.has_read_all, self.stopped = threading.Event(), threading.Event()
        self._listings: dict[Path, _Listing] = {}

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

    def admits(self, path: Path) -> bool:
        """Whether a file there would be read."""
        rules, folder = IgnoreRules.at_root(self.root), self.root
        for part in path.parent.relative_to(self.root).parts:
            if not screening.is_source_folder(part) or rules.ignores(folder := folder / part, is_folder=True):
                return False
            rules = rules.inside(folder)
        return screening.is_source_name(path.name) and not rules.ignores(path, is_folder=False)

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
            if count == 0:  # for whatever changed before the watch began
                self._read({self.root}, is_deep=True)
            elif changed := {path.parent for path in paths if _may_matter(path)}:
                self._read(changed, is_deep=False)
            if paths & watched or self._listings.keys() != watched:
                return

    def _read(self, folders: set[Path], is_deep: bool) -> None:
        for folder in sorted(folders):
            if folder == self.root or folder in self._listings:
                self._read_folder(folder, is_deep)
        self._index.publish()

    def _read_folder(self, folder: Path, is_deep: bool) -> None:
        old = self._listings.get(folder, _Listing())
        new = self._listings[folder] = self._list(folder, old)
        self._forget(folder, old, new)
        for name, stamp in new.files.items():
            if old.files.get(name) != stamp and not self.stopped.is_set():
                self.read_file(folder / name)
        for inner in (folder / name for name in sorted(new.folders) if not self.stopped.is_set()):
            is_new = inner not in self._listings
            if is_new and len(self._listings) >= MOST_FOLDERS:
                self._index.report_full(f"{MOST_FOLDERS:,} folders")
            elif is_new or is_deep or new.rules != old.rules:
                self._read_folder(inner, is_deep)

    def _list(self, folder: Path, old: _Listing) -> _Listing:
        outer = None if folder == self.root else self._listings[folder.parent].rules
        rules = outer.inside(folder) if outer else IgnoreRules.at_root(folder)
        admitted = {*old.files, *old.folders} if rules == old.rules else set()
        files: dict[str, tuple[int, ...]] = {}
        folders = set()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                is_folder = entry.is_dir(follow_symlinks=False)
                if entry.is_symlink() or not (entry.name in admitted or _is_wanted(entry, is_folder, rules)):
                    continue
                if is_folder:
                    folders.add(entry.name)
                elif entry.is_file():
                    with contextlib.suppress(OSError):
                        status = entry.stat()
                        files[entry.name] = (status.st_ctime_ns, status.st_size, status.st_ino)
        return _Listing(rules, files, frozenset(folders))

    def _forget(self, folder: Path, old: _Listing, new: _Listing) -> None:
        for name in old.files.keys() - new.files.keys():
            self._index.put(self._name(folder / name), None)
        for name in old.folders - new.folders:
            self._forget(folder / name, self._listings.pop(folder / name, _Listing()), _Listing())

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()


def _is_wanted(entry: os.DirEntry[str], is_folder: bool, rules: IgnoreRules) -> bool:
    is_source = screening.is_source_folder if is_folder else screening.is_source_name
    return is_source(entry.name) and not rules.ignores(Path(entry.path), is_folder)


def _may_matter(path: Path) -> bool:
    return path.name == ".gitignore" or screening.is_source_name(path.name) or os.path.isdir(path)


def _open_unless_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
