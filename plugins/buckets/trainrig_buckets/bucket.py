"""The requests to one bucket. Only the worker imports this: obstore hangs in a fork of a process that used it."""

import hashlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import obstore
from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import AzureStore, GCSStore, S3Store
from pydantic import ValidationError

from trainrig import ConfigError
from trainrig_buckets.layout import MANIFEST, Manifest, chunks_of

if TYPE_CHECKING:
    from obstore import ObjectMeta, PutResult, UpdateVersion

_PART_BYTES, _PARTS_AT_ONCE, _MOST_PARTS = 8 * 2**20, 4, 9000
_SECONDS_FOR_A_PART = 120
_KEYS = {
    "s3": "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS, or run: gcloud auth application-default login",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, with AZURE_STORAGE_ACCOUNT_KEY or AZURE_USE_AZURE_CLI=true",
}
_CAUSES = {
    r"NoSuchBucket|ContainerNotFound|bucket does not exist": "there is no such bucket. Mend its name, or create it",
    r"AuthorizationHeaderMalformed|PermanentRedirect|IllegalLocationConstraint|configured region": (
        "the bucket is in another region. Set AWS_REGION to its own"
    ),
    r"InvalidAccessKeyId|SignatureDoesNotMatch|ExpiredToken|AuthenticationFailed|401 Unauthorized": (
        "the key is wrong, or has expired. Set {keys}"
    ),
    r"performing token request": "no key was found. Set {keys}",
    r"403 Forbidden|AccessDenied": "access is denied. The key must be allowed to list, read, write and delete there",
    r"error sending request|timed out": "it does not answer. Check the network, and the endpoint if one is set",
}


class BucketError(ConfigError):
    """A request has failed, and may or may not have had its effect."""


class Missing(BucketError):
    pass


class Refused(BucketError):
    """The manifest is not the one that was expected."""


@dataclass(frozen=True)
class Head:
    """A manifest, as it was read or written."""

    manifest: Manifest
    version: "UpdateVersion | None" = None
    """GCS compares the version, and the others the tag. None if there is no manifest yet."""
    written_at: float = 0

    @property
    def live_until(self) -> float:
        return self.written_at + self.manifest.lease_seconds if self.manifest.lease_seconds else 0


class Bucket:
    def __init__(self, url: str, lease_seconds: float) -> None:
        self.url, self._scheme = url, url.partition("://")[0]
        with self._explained():
            connect = _client(self._scheme, url.partition("://")[2])

            def store(seconds: float, retries: int) -> S3Store | GCSStore | AzureStore:
                options = {"timeout": timedelta(seconds=seconds), "allow_http": True}
                retry = {"max_retries": retries, "retry_timeout": timedelta(seconds=seconds)}
                found: S3Store | GCSStore | AzureStore = connect(client_options=options, retry_config=retry)
                return found

            # obstore's defaults would let one request outlast a lease.
            self._quick, self._slow = store(max(lease_seconds / 3, 2), 3), store(_SECONDS_FOR_A_PART, 5)

    def head(self, run: str) -> Head:
        try:
            with self._explained():
                found = obstore.get(self._quick, join(run, MANIFEST))
                meta, data = found.meta, bytes(found.bytes())
            manifest = Manifest.model_validate_json(data)
        except Missing:
            return Head(Manifest())
        except ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise ConfigError(f"{self.url}/{join(run, MANIFEST)} is damaged: {problem}.") from None
        if manifest.format > Manifest().format:
            raise ConfigError(f"{self.url}/{run} was written by a later trainrig-buckets. Upgrade it.")
        return Head(manifest, _version(meta), meta["last_modified"].timestamp())

    def swap(self, run: str, before: Head, manifest: Manifest) -> Head:
        data = manifest.model_dump_json(indent=1).encode()
        with self._explained():
            put = obstore.put(self._quick, join(run, MANIFEST), data, mode=before.version or "create")
        return Head(manifest, _version(put))

    def folders(self, key: str) -> list[str]:
        with self._explained():
            return list(obstore.list_with_delimiter(self._quick, key or None)["common_prefixes"])

    def objects(self, key: str) -> "list[ObjectMeta]":
        """All that lie under a key."""
        with self._explained():
            return list(obstore.list(self._quick, key or None).collect())

    def about(self, key: str) -> "ObjectMeta | None":
        with suppress(Missing), self._explained():
            return obstore.head(self._quick, key)
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._explained():
            obstore.put(self._slow, key, data, use_multipart=False)

    def upload(self, key: str, file: BinaryIO, size: int) -> None:
        """Only a few parts are in memory at a time."""
        if size <= _PART_BYTES:
            return self.put(key, b"".join(chunks_of(file, size)))
        with self._explained():
            part = max(_PART_BYTES, size // _MOST_PARTS)
            obstore.put(self._slow, key, chunks_of(file, size), chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

    def parts(self, key: str, size: int, sha256: str | None = None, tag: str | None = None) -> Iterator[bytes]:
        """An object's content. In parts, so that a request's time limit does not depend on the object's size."""

        def part(start: int) -> bytes:
            options: Any = {"range": (start, min(start + _PART_BYTES, size))} | ({"if_match": tag} if tag else {})
            with self._explained():
                return bytes(obstore.get(self._slow, key, options=options).bytes())

        digest, starts = hashlib.sha256(), range(0, size, _PART_BYTES)
        with ThreadPoolExecutor(_PARTS_AT_ONCE) as threads:
            for first in range(0, len(starts), _PARTS_AT_ONCE):
                for data in threads.map(part, starts[first : first + _PARTS_AT_ONCE]):
                    digest.update(data)
                    yield data
        if sha256 not in (None, digest.hexdigest()):
            raise ConfigError(f"{self.url}/{key} is damaged: it fails its checksum.")

    def delete(self, key: str) -> None:
        with suppress(Missing), self._explained():
            obstore.delete(self._quick, key)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """A server's answer may repeat a key or a signature, so none of its own words are passed on."""
        try:
            yield
        except (PreconditionError, AlreadyExistsError):
            raise Refused(f"{self.url}: an object has been changed by somebody else.") from None
        except (BaseError, FileNotFoundError) as error:
            text = str(error)
            cause = next((cause for pattern, cause in _CAUSES.items() if re.search(pattern, text)), None)
            if cause is None and isinstance(error, FileNotFoundError):
                raise Missing(f"{self.url}: an object is missing: {_safe_summary(text)}.") from None
            cause = cause.format(keys=_KEYS[self._scheme]) if cause else _safe_summary(text)
            raise BucketError(f"{self.url}: {cause}.") from None


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _version(about: "ObjectMeta | PutResult") -> "UpdateVersion":
    """The condition for the next write. obstore gives None for a missing version, but refuses to be given it."""
    if about["version"] is None:
        return {"e_tag": about["e_tag"]}
    return {"e_tag": about["e_tag"], "version": about["version"]}


def _safe_summary(text: str) -> str:
    code = re.search(r"<Code>(\w+)</Code>", text)
    return re.sub(r"\?\S*|<.*", "", text.partition("\n")[0]).strip(" :.") + (f" ({code[1]})" if code else "")


def _client(scheme: str, name: str) -> "partial[Any]":
    """obstore finds Google's and Azure's keys by itself. Of AWS's it would miss profiles, files and SSO."""
    if scheme != "s3":
        return partial(GCSStore if scheme == "gs" else AzureStore, name)
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError
    from obstore.auth.boto3 import Boto3CredentialProvider

    try:
        session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
        if session.get_credentials() is None:
            raise ConfigError(f"s3://{name}: no key was found. Set {_KEYS['s3']}.")
        keys = Boto3CredentialProvider(session, ttl=timedelta(minutes=9))  # botocore renews one with 10 minutes left.
        texts = [each for each in keys().values() if isinstance(each, str)]
        if not all(re.fullmatch(r"[ -~]*", each) for each in texts):  # obstore would panic.
            raise ConfigError(f"s3://{name}: a key or token has a line break or another odd character. Take that out.")
        client = session.client("s3").meta
    except (BotoCoreError, ClientError) as error:
        raise ConfigError(f"s3://{name}: {_safe_summary(str(error))}.") from None
    region = session.region_name or "us-east-1"
    return partial(S3Store, name, endpoint=client.endpoint_url, region=region, credential_provider=keys)
