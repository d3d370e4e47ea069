"""The releases of Lightning whose source the overrides in this package were read against."""

import lightning

from trainrig._base.terminal import notice

TESTED = ("2.6.6",)


def is_tested() -> bool:
    return lightning.__version__ in TESTED


def mention_if_untested() -> None:
    if not is_tested():
        notice(
            f"Lightning {lightning.__version__} has not been tested with trainrig, which extends its loops. The "
            f"overrides that only save time are off. If anything looks wrong: pip install lightning=={TESTED[-1]}"
        )
