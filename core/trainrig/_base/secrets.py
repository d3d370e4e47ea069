"""Tells keys, tokens and passwords from other values, and keeps those it has met out of any text."""

import functools
import json
import os
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "<hidden>"
VARIABLE = re.compile(r"\$\{(?:config_dir|env:([^{}]*))\}")

# These match a name in snake case.
_PASSWORD = re.compile(
    r"(.*_)?(\w*passw(or)?d|passphrase|passcode|secret|api_?key)|(.*_)?(db|pg|sql|mysql|smtp|ftp|user|admin)_(pass|pwd)"
)
_CREDENTIAL = re.compile(
    r"(.*_)?(credentials?|authorization|secrets|passwords|api_keys|webhook(_url)?"
    r"|(api|access|private|secret|license|auth|app|account|client|service|subscription|encryption|signing|ssh"
    r"|wandb|comet|neptune|mlflow|hf|openai|anthropic|aws|azure|kaggle)_?key(_id)?"
    r"|(api|access|auth|hf|hub|bearer|session|refresh|github|gitlab)_?token)"
)
_TOKEN = re.compile(r"(.*_)?token")
_KEY = re.compile(r"(.*_)?(key|auth|pass|pwd|pat|cookie|sig|signature)")
_SECRET_VARIABLE = re.compile(r"(^|_)(key|token|secret|credentials?)(_|$)|token$|_(pass|pwd|pat)$")
_NO_SECRET = re.compile(
    r"(.*_)?(pad(ding)?|[be]os|eo[td]|unk(nown)?|oov|sep|cls|mask|start|end|stop|blank|special|image|placeholder"
    r"|target|label|input|sort|cache|primary|public)_(token|key)|.*_(file|path|dir)"
)

_SPECIAL_TOKEN = re.compile(r"\[.*\]|<.*>|\W*+[^\W\d]{0,5}+\W*+", re.DOTALL)
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*+\d)(?=\d*+[A-Za-z])[A-Za-z0-9]{16}")
_ISSUED = re.compile(
    r"(?<![\w-])(?:gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}|hf_[A-Za-z]{30,}|sk-[\w-]{32,}"
    r"|xox[abp]-[\w-]{20,})|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----"
)
# A password may have an unescaped slash, but what begins like a port is none.
_URL_USER = re.compile(r"://([^/@:\s\[]*+)(?::([^/\s]+|(?!\d*+/)[^\s]{1,256}))?@")
_ASSIGNMENT = re.compile(r"(?<![\w-])([\w-]++)=(?=([^\s&;'\"]{1,4096}))")
_FLAG = re.compile(r"(?<![\w-])--?(?!(?:no|ask|use|prompt)[-_])([A-Za-z][\w-]*+)")
_FLAG_AND_WORD = re.compile(_FLAG.pattern + r""" (?!-|["']?(?:\s|\$[A-Z{]))("[^"]{1,4096}|'[^']{1,4096}|\S{1,4096})""")
_QUOTED_PAIR = re.compile(r"""["']([\w-]++)["']\s*+:\s*+["']([^"']{1,4096})""")

# A whole number with more digits than these may well be a key.
_NUMBER = r"[-+]?(\d{1,12}(\.\d{0,17})?|\.\d{1,17})(e[-+]?\d{1,3})?"
_PLAIN = re.compile(rf"|true|false|yes|no|on|off|null|none|{_NUMBER}(, ?[-+]?\d{{1,3}})*,?", re.IGNORECASE)
_EVERYDAY = re.compile(r".{,5}|[^\W\d_]{,7}", re.DOTALL)

_SHORTEST = 4
_SURELY_UNIQUE = 8

_known: frozenset[str] = frozenset()
_private: frozenset[str] = frozenset()
"""Values from the environment. They count where a text is one of them as a whole."""


def is_secret(key: object, value: object) -> bool:
    """Whether the key's name makes this value a secret, as `api_key` does."""
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
        return False
    name = _snake_case(str(key))
    if _PASSWORD.fullmatch(name):
        return True
    if not isinstance(value, str) or _NO_SECRET.fullmatch(name):
        return False
    if name == "pwd":  # Or else it is the working directory.
        return not value.startswith(("/", ".", "~"))
    if _TOKEN.fullmatch(name) and not _SPECIAL_TOKEN.fullmatch(value):
        return True
    return bool(_CREDENTIAL.fullmatch(name) or (_KEY.fullmatch(name) and _RANDOM.search(value)))


def is_secret_variable(name: str) -> bool:
    name = name.lower()
    is_named_so = _SECRET_VARIABLE.search(name) or _PASSWORD.fullmatch(name) or _CREDENTIAL.fullmatch(name)
    return bool(is_named_so) and not _NO_SECRET.fullmatch(name)


def secrets_within(text: str) -> list[str]:
    """The secrets inside a URL, a connection string, JSON or a command line, and tokens with a known prefix."""
    found = _ISSUED.findall(text)
    for user, password in _URL_USER.findall(text):
        if password or _RANDOM.search(user):
            found.append(password or user)
    found += [value for key, value in _QUOTED_PAIR.findall(text) if is_secret(key, value)]
    words = ((flag, word.strip("'\"")) for flag, word in _FLAG_AND_WORD.findall(text))
    found += [word for flag, word in words if is_secret(flag, word)]
    end = 0
    for match in _ASSIGNMENT.finditer(text):  # They overlap, as in `url=http://host?token=...`.
        if match.start() >= end and is_secret(match[1], match[2]):
            found.append(match[2])
            end = match.end(2)
    return found


def is_secret_argument(before: object, value: object) -> bool:
    """Whether an item of a list is a secret because of the flag before it, such as `--password`."""
    flag = _FLAG.fullmatch(before) if isinstance(before, str) else None
    return flag is not None and is_secret(flag[1], value) and not str(value).startswith("-")


def secrets_in(key: object, value: object) -> list[str]:
    """The texts that must not be shown on account of one value."""
    found = secrets_within(value) if isinstance(value, str) else []
    return [*found, str(value)] if is_secret(key, value) else found


def remember(secrets: Iterable[str]) -> None:
    """Make `hide_secrets` hide these for the rest of the process."""
    global _known
    if new := set(secrets) - _known:
        _known = _known | new


def is_plain_value(text: str) -> bool:
    """Whether it is a number, a flag, or a list of indices such as `0,1`."""
    return bool(_PLAIN.fullmatch(text.strip()))


def is_everyday(text: str) -> bool:
    """Whether it is so short, as `adam` and `bf16` are, that it stands in other texts by chance."""
    return bool(_EVERYDAY.fullmatch(text))


def remember_private(values: Iterable[str], whole: str) -> None:
    """Hide values from the environment, which may be secret. `whole` is the config's text that they went into."""
    global _private
    values = list(values)
    remember(value for value in values if not is_everyday(value))
    if new := {each for each in (*values, whole) if len(each) >= _SHORTEST} - _private:
        _private = _private | new


def is_private(text: str) -> bool:
    """Whether it holds a secret that this process has met, or is a withheld value from the environment."""
    return text in _private or hide_secrets(text) != text


def with_variables(key: object, recorded: str) -> str:
    """A recorded text with its `${env:NAME}` filled in, unless that gives a key, token or password."""
    names = [name for name in VARIABLE.findall(recorded) if name]
    if not names or any(name not in os.environ or is_secret_variable(name) for name in names):
        return recorded
    filled = VARIABLE.sub(lambda match: os.environ[match[1]] if match[1] else match[0], recorded)
    return recorded if secrets_in(key, filled) else filled


def hide_secrets(text: str) -> str:
    """The text without the secrets that this process has met. Use it on whatever you send elsewhere.

    Call it before the text is cut or escaped, which could leave a part that is not recognised.
    """
    return pattern_for(_known).sub(HIDDEN, text)


def without_logins(text: str) -> str:
    """The text with `user:password@` removed from each URL, whether or not it is a known secret."""
    return re.sub(r"(?<=://)[^/\s]+@", "", text)


@functools.lru_cache(maxsize=4)
def pattern_for(secrets: frozenset[str]) -> re.Pattern[str]:
    """Matches the secrets in all their spellings. A short one must be a whole word, and one under four is skipped."""
    forms = {form for each in secrets for form in _spellings(each) if len(form) >= _SHORTEST}
    choices = [
        re.escape(form) if len(form) >= _SURELY_UNIQUE else rf"(?<![^\W_])(?<!\d\.){re.escape(form)}(?![^\W_])"
        for form in sorted(forms, key=len, reverse=True)
    ]
    return re.compile("|".join(choices) or "(?!)")


def _spellings(secret: str) -> set[str]:
    bare = secret.strip().removeprefix("Bearer ").removeprefix("Basic ")
    in_urls = (quote(bare, safe="", errors="replace"), quote_plus(bare, errors="replace"), unquote(bare))
    # Twice, as for JSON in the repr of an exception.
    return {secret, *in_urls, *(twice for once in _escaped(bare) for twice in _escaped(once))}


def _escaped(text: str) -> set[str]:
    """As it is, and as it stands within a string of JSON's or Python's."""
    if text.isascii() and text.isprintable() and not {*"\\'\""} & {*text}:
        return {text}
    in_python = {repr(text)[1:-1], ascii(text)[1:-1], repr(text.encode(errors="replace"))[2:-1], repr(f'"{text}')[2:-1]}
    return {text, *in_python, json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}


@functools.lru_cache(maxsize=256)
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name[-100:]).lower().rstrip("_0123456789")
