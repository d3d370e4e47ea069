"""Uploads a run's folder as it was at one moment. The engine resumes from any moment, as it does after a kill."""

import os
import re
import stat
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from trainrig_buckets import layout
from trainrig_buckets.bucket import join
from trainrig_buckets.cache import in_parallel
from trainrig_buckets.layout import LAST, OBJECTS, RECORD, Entry, Notes
from trainrig_buckets.lease import Lease

_SECONDS_FOR_READERS = 60
"""How long an object stays after it has been replaced."""
_SECONDS_FOR_A_DELETION = 0.5


class FolderChanged(Exception):
    """The folder changed while it was looked at."""


class FolderEmptied(Exception):
    """The folder has lost what the bucket's copy resumes from."""


class Commits:
    def __init__(self, lease: Lease, folder: Path) -> None:
        self._lease, self._bucket, self._folder = lease, lease.bucket, folder
        self._digests = Notes.of(folder).digests
        self._uploaded: dict[str, Entry] = {}
        """By digest, for a commit that has not got through yet."""
        self._replaced: list[tuple[float, set[str]]] = []

    def commit(self, *, may_delete: bool = False) -> None:
        lease, before = self._lease, self._lease.manifest
        known = self._uploaded | {entry.sha256: entry for entry in before.files.values()}
        with ExitStack() as opened:
            found, streams = self._snapshot(known, opened)
            if LAST in before.files and not (may_delete or {LAST, RECORD} <= found.keys()):
                raise FolderEmptied
            links = self._links(found)
            files = self._entries({name: x for name, x in found.items() if stat.S_ISREG(x.st_mode)}, streams, known)
        if LAST in before.files and not may_delete:
            self._refuse_if_being_deleted(files)
        if (files, links) != (lease.manifest.files, lease.manifest.links):
            lease.swap(files=files, links=links)
        objects = {entry.object for entry in (*known.values(), *self._uploaded.values())}
        self._replaced.append((time.monotonic(), objects - {entry.object for entry in files.values()}))
        self._uploaded = {}
        while self._replaced and time.monotonic() - self._replaced[0][0] > _SECONDS_FOR_READERS:
            unused = self._replaced.pop(0)[1] - {entry.object for entry in lease.manifest.files.values()}
            in_parallel(self._bucket.delete, [join(lease.run, name) for name in unused])

    def swap_and_clear(self, **changes: float) -> None:
        """Update the manifest, and delete all objects that it lacks. The swap proves that none is a successor's."""
        run = self._lease.run
        objects = {each["path"] for each in self._bucket.objects(join(run, OBJECTS))}
        self._lease.swap(**changes)
        unused = objects - {join(run, entry.object) for entry in self._lease.manifest.files.values()}
        in_parallel(self._bucket.delete, unused)

    def write_notes(self) -> None:
        """Save the digests, so that the next command need not hash the checkpoints again."""
        if (self._folder / RECORD).exists():
            Notes(digests=self._digests).write(self._folder)

    def _refuse_if_being_deleted(self, files: dict[str, Entry]) -> None:
        """Files that vanish without a new checkpoint may be the start of an `rm -r`. Wait a moment to see."""
        before = self._lease.manifest.files
        if files[LAST] == before.get(LAST) and any(not name.startswith(".") for name in before.keys() - files.keys()):
            time.sleep(_SECONDS_FOR_A_DELETION)
        if not all((self._folder / name).exists() for name in (LAST, RECORD)):
            raise FolderEmptied

    def _snapshot(
        self, known: dict[str, Entry], opened: ExitStack
    ) -> tuple[dict[str, os.stat_result], dict[str, BinaryIO]]:
        """List the folder, open the changed files, and list it again. Equal listings show one consistent moment."""
        found = layout.files_in(self._folder)
        streams: dict[str, BinaryIO] = {}
        try:
            for name, status in found.items():
                if stat.S_ISREG(status.st_mode) and self._digests.get(layout.signature(status)) not in known:
                    streams[name] = opened.enter_context((self._folder / name).open("rb"))
        except FileNotFoundError:
            raise FolderChanged from None
        again = layout.files_in(self._folder)
        is_same = again.keys() == found.keys() and all(
            again[name].st_ino == os.fstat(streams[name].fileno()).st_ino == status.st_ino
            if name in streams
            else layout.signature(again[name]) == layout.signature(status)
            for name, status in found.items()
        )
        if not is_same:
            raise FolderChanged
        return again, streams  # Files that grow, such as the metrics, are then no older than the checkpoints.

    def _entries(
        self, found: dict[str, os.stat_result], streams: dict[str, BinaryIO], known: dict[str, Entry]
    ) -> dict[str, Entry]:
        """Content that the bucket has already is not sent again, whatever its name is now."""
        lease, digests = self._lease, {}
        settled: dict[str, str] = {}
        place = join(OBJECTS, f"{lease.manifest.write:09}-{uuid.uuid4().hex[:8]}")
        for name, status in found.items():
            mark, is_settled = layout.signature(status), layout.is_settled(status)
            if name in streams and (stand_in := layout.stands_for(streams[name])):
                known.setdefault(stand_in.sha256, stand_in)
                digests[mark] = stand_in.sha256
            elif mark not in digests:
                digests[mark] = (
                    layout.digest_of(streams[name], status.st_size) if name in streams else self._digests[mark]
                )
            settled |= {mark: digests[mark]} if is_settled or name not in streams else {}
        self._digests = settled
        by_name = {name: digests[layout.signature(status)] for name, status in found.items()}
        # Of several names for the same content, the object gets the one that a person would look for.
        names = sorted(found, key=lambda name: (name == LAST, "best" in name, not name.startswith(".")))
        new = {by_name[name]: name for name in names if by_name[name] not in known}

        def send(digest: str) -> None:
            name = new[digest]
            key = re.sub(r"[^\w./=-]", lambda odd: f"_{ord(odd[0]):x}_", name, flags=re.ASCII)
            stream, status = streams[name], found[name]
            entry = Entry(object=join(place, key), size=status.st_size, sha256=digest, mtime_ns=status.st_mtime_ns)
            self._bucket.upload(join(lease.run, entry.object), stream, entry.size)
            mark = layout.signature(status)
            is_untouched = mark in settled and mark == layout.signature(os.fstat(stream.fileno()))
            if not is_untouched and layout.digest_of(stream, entry.size) != digest:
                self._replaced.append((time.monotonic(), {entry.object}))
                raise FolderChanged
            self._uploaded[digest] = entry

        if new and time.time() - lease.renewed_at > lease.seconds / 2:  # We may have stood still, and been replaced.
            lease.swap()
        is_large = {digest: found[name].st_size > 2**20 for digest, name in new.items()}
        in_parallel(send, [digest for digest in new if not is_large[digest]])
        for digest in filter(is_large.get, new):  # One at a time, so that memory does not grow with their number.
            send(digest)
        entries = self._uploaded | known
        return {
            name: entries[by_name[name]].model_copy(update={"mtime_ns": found[name].st_mtime_ns})
            for name in sorted(found)
        }

    def _links(self, found: dict[str, os.stat_result]) -> dict[str, str]:
        """What a link leads to outside the run is not the run's, and stays on this machine."""
        links = {}
        for name in (name for name, status in found.items() if stat.S_ISLNK(status.st_mode)):
            with suppress(ValueError):
                links[name] = Path(os.path.realpath(self._folder / name)).relative_to(self._folder).as_posix()
        return {name: target for name, target in links.items() if target != "."}
