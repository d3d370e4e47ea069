"""Makes the cache what the bucket has. The bucket always wins, whatever a folder has that is newer."""

import hashlib
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO, TypeVar

from filelock import FileLock

from trainrig import ConfigError, replacing
from trainrig_buckets import layout
from trainrig_buckets.bucket import Bucket, BucketError, Head, Missing, join
from trainrig_buckets.layout import CHECKPOINTS, HEADER_BYTES, NOTES, OBJECTS, RECORD, Entry, Manifest, Notes

T = TypeVar("T")
R = TypeVar("R")

_LARGE_BYTES = 2**20
_ATTEMPTS = 4
_READ_BY_ENGINE = re.compile(r"checkpoints/((last|previous|best|[^/]+-step\d+|fit\d+|requested-\d+)\.ckpt|shards/.+)")
"""The engine calls `fetch` before it reads these, so they need no download until then."""


class Cache:
    def __init__(self, bucket: Bucket, folder: Path) -> None:
        self.bucket, self.folder = bucket, folder

    def key(self, path: Path) -> str:
        return "/".join(path.relative_to(self.folder).parts)

    def refresh(self, path: Path, has_weights: bool) -> None:
        run = self._run_around(path)
        if (run and self._refresh_run(run)) or (run != path and self._refresh_run(path)):
            if has_weights and run not in (None, path):
                self._fetch_weights(path)
        elif not self._refresh_runs_under(path, depth=2):
            outer = [each for each in path.parents if self.folder in each.parents]
            is_in_run = any(map(self._refresh_if_allowed, outer))
            if has_weights:
                self._fetch_weights(path) if is_in_run else self._download_plain(path)

    def fetch(self, path: Path) -> None:
        if (run := self._run_around(path)) is None:
            return
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                with self._lock_for(run):
                    in_parallel(lambda file: self._fill(run, file), layout.stand_ins(path))
                return
            except Missing:  # The run has been trained on meanwhile.
                if not attempts_left:
                    raise
                self._refresh_run(run)

    def restore(self, run: Path, manifest: Manifest) -> None:
        """Make the folder the manifest's, for a new holder. The engine's checkpoints stay stand-ins until read."""
        with self._lock_for(run):
            notes = self._make_equal(run, Head(manifest), Notes(digests=Notes.of(run).digests))
            Notes(digests=notes.digests).write(run)
            wanted = [name for name in manifest.files if not _READ_BY_ENGINE.fullmatch(name)]
            in_parallel(lambda name: self._fill(run, run / name), wanted)

    def post(self, file: Path, data: bytes) -> None:
        self.bucket.put(self.key(file), data)

    def hand_over(self, file: Path) -> bytes:
        run = self._run_of(file)
        name = join(OBJECTS, uuid.uuid4().hex, file.relative_to(run).as_posix())
        with file.open("rb") as stream:
            status = os.fstat(stream.fileno())
            digest = layout.digest_of(stream, status.st_size)
            self.bucket.upload(join(self.key(run), name), stream, status.st_size)
        entry = Entry(object=name, size=status.st_size, sha256=digest, mtime_ns=status.st_mtime_ns)
        file.unlink()
        return entry.model_dump_json().encode()

    def take_over(self, file: Path, receipt: bytes) -> None:
        entry = Entry.model_validate_json(receipt)
        self._draft(self._run_of(file), file, entry, is_deferred=True).replace(file)

    # Runs.

    def _run_around(self, path: Path) -> Path | None:
        inside = (each for each in (path, *path.parents) if self.folder in each.parents)
        return next((each for each in inside if os.path.isfile(each / NOTES) or os.path.isfile(each / RECORD)), None)

    def _run_of(self, file: Path) -> Path:
        if (run := self._run_around(file)) is None:
            raise ConfigError(f"{file} lies in no run.")
        return run

    def _refresh_runs_under(self, path: Path, depth: int) -> bool:
        children = {self.folder / key for key in self.bucket.folders(self.key(path))}
        children |= {each for each in path.glob("[!.]*") if each.is_dir()}

        def look(child: Path) -> bool:
            return self._refresh_run(child) or (depth > 1 and self._refresh_runs_under(child, depth - 1))

        return any(in_parallel(look, [each for each in children if self.folder in each.resolve().parents]))

    def _refresh_if_allowed(self, run: Path) -> bool:
        with suppress(BucketError):  # A key may be good for only a part of the bucket.
            return self._refresh_run(run)
        return False

    def _refresh_run(self, run: Path) -> bool:
        """Bring one run up to date, and say whether there is a run at that path."""
        if run == self.folder or os.path.isfile(run):
            return False
        with self._lock_for(run):
            for attempts_left in reversed(range(_ATTEMPTS)):
                if layout.is_held_here(run):
                    break
                head = self.bucket.head(self.key(run))
                if not head.manifest.files:
                    is_being_made = head.manifest.lease_seconds > 0
                    if (run / NOTES).exists() and not is_being_made:
                        shutil.rmtree(run)
                    return False
                try:
                    if (notes := self._make_equal(run, head, before := Notes.of(run))) != before:
                        notes.write(run)
                    break
                except Missing:  # Its writer has replaced that object meanwhile.
                    if not attempts_left:
                        raise
        return True

    def _make_equal(self, run: Path, head: Head, notes: Notes) -> Notes:
        files, links, present = head.manifest.files, head.manifest.links, layout.files_in(run)
        stale = [name for name in files if not _is_equal(run / name, present.get(name), files[name], notes)]
        # A reader keeps what this machine has added, such as the shards of a node that is not the holder's.
        doubtful = present.keys() if notes.names is None else present.keys() & notes.names
        drafts: dict[str, Path] = {}

        def download(name: str) -> None:
            is_read = "/" not in name or name.startswith("source/") or files[name].size < _LARGE_BYTES
            is_deferred = bool(_READ_BY_ENGINE.fullmatch(name)) or not is_read
            drafts[name] = self._draft(run, run / name, files[name], is_deferred=is_deferred)

        try:
            in_parallel(download, stale)
            for name in doubtful - files.keys():
                _remove(run / name, run)
            for name in sorted(drafts, key=RECORD.__eq__):  # The record must not be ahead of the checkpoints.
                drafts[name].replace(run / name)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
        for name, target in links.items():
            if not os.path.lexists(run / name) and (run / name).parent.resolve() == (run / name).parent:
                (run / name).parent.mkdir(parents=True, exist_ok=True)
                (run / name).symlink_to(os.path.relpath(run / target, (run / name).parent))
        (run / CHECKPOINTS).mkdir(exist_ok=True)
        digests = {layout.signature((run / name).stat()): entry.sha256 for name, entry in files.items()}
        return Notes(digests=digests, names=[*files, *links], live_until=head.live_until)

    def _draft(self, run: Path, file: Path, entry: Entry, *, is_deferred: bool) -> Path:
        """A hidden file beside `file`, with the entry's content, or with a stand-in for it if that is deferred."""
        with _writing(draft := file.with_name(f".{uuid.uuid4().hex}.partial"), entry.mtime_ns) as stream:
            if is_deferred and entry.size > HEADER_BYTES:
                layout.write_stand_in(stream, entry)
            else:
                stream.writelines(self.bucket.parts(join(self.key(run), entry.object), entry.size, entry.sha256))
        return draft

    def _fill(self, run: Path, file: Path) -> None:
        """Download into a stand-in, in place, since the holder may rename it meanwhile. The header goes in last."""
        with file.open("rb+", buffering=0) as stream:
            if (entry := layout.stands_for(stream)) is None:
                return
            parts = self.bucket.parts(join(self.key(run), entry.object), entry.size, entry.sha256)
            first, before = next(parts), os.fstat(stream.fileno())
            stream.seek(HEADER_BYTES)
            with open(stream.fileno(), "wb", closefd=False) as rest:
                rest.write(first[HEADER_BYTES:])
                rest.writelines(parts)
            os.fsync(stream.fileno())
            os.pwrite(stream.fileno(), first[:HEADER_BYTES], 0)
            os.utime(stream.fileno(), ns=(before.st_mtime_ns, before.st_mtime_ns))

    def _lock_for(self, path: Path) -> FileLock:
        """The lock on one path of the cache, which commands and ranks share."""
        return FileLock(self.folder / ".turns" / hashlib.sha256(os.fsencode(self.key(path))).hexdigest()[:16])

    # Objects that are no run's.

    def _fetch_weights(self, path: Path) -> None:
        is_object = path.relative_to(self._run_around(path) or self.folder).parts[:1] == (OBJECTS,)
        self._download_plain(path) if is_object else self.fetch(path)

    def _download_plain(self, path: Path) -> None:
        key = self.key(path)
        with self._lock_for(path):
            single = self.bucket.about(key) if key else None
            found = [single] if single and single["size"] else self.bucket.objects(key)
            by_file = {self.folder / each["path"]: each for each in found if each["size"]}
            for file in [path / name for name in layout.files_in(path)] or [path]:
                if file not in by_file and file.is_file():
                    _remove(file, self.folder)
            for file, about in by_file.items():
                if ".." in PurePosixPath(about["path"]).parts:
                    raise ConfigError(f"{self.bucket.url}/{about['path']} cannot be kept as a file.")
                # Its time stands for its version, which the bucket's own time tells only to the second.
                stamp = int(about["last_modified"].timestamp()) * 10**9
                stamp += int(hashlib.sha256(str(about["e_tag"]).encode()).hexdigest(), 16) % 10**9
                if not file.is_file() or (file.stat().st_size, file.stat().st_mtime_ns) != (about["size"], stamp):
                    with _writing(file, stamp) as stream:
                        stream.writelines(self.bucket.parts(about["path"], about["size"], tag=about["e_tag"]))


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(6) as threads:
        return list(threads.map(work, items))


@contextmanager
def _writing(file: Path, mtime_ns: int) -> Iterator[BinaryIO]:
    file.parent.mkdir(parents=True, exist_ok=True)
    with replacing(file) as stream:
        yield stream
        stream.flush()
        os.utime(stream.fileno(), ns=(mtime_ns, mtime_ns))


def _is_equal(file: Path, status: os.stat_result | None, entry: Entry, notes: Notes) -> bool:
    if status is None or not stat.S_ISREG(status.st_mode) or status.st_size != entry.size:
        return False
    with file.open("rb") as stream:
        if stand_in := layout.stands_for(stream):
            return stand_in.object == entry.object
        digest = notes.digests.get(layout.signature(status)) or layout.digest_of(stream, entry.size)
    if digest == entry.sha256 and not entry.size:  # An empty file says all that it has to say by its time.
        os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns))
    return digest == entry.sha256


def _remove(file: Path, top: Path) -> None:
    file.unlink(missing_ok=True)
    with suppress(OSError):  # It holds other files.
        for folder in file.parents[: len(file.relative_to(top).parts) - 1]:
            folder.rmdir()
