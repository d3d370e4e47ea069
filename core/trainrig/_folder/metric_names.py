"""Reads from a metric's name whether higher or lower is better, where the name says so."""

import re
from collections.abc import Iterator
from typing import Literal

Mode = Literal["min", "max"]

_HIGHER = re.compile(
    r"acc(uracy)?\d*|f1(score)?|fbeta(score)?|auc|au(ro|pr)c|precision|recall|sensitivity|specificity"
    r"|m?iou|jaccard(index)?|dice|psnr|ssim|bleu|rouge\w*|r2(score)?|mcc|kappa|ndcg|mrr|cmc|reward"
    r"|corr(coef|elation)?|exactmatch|spearman\w*|pearson\w*|kendall\w*|persecond"
)
_LOSS = re.compile(r"loss(es)?|errors?|err")
_LOWER = re.compile(
    r"nll|neg(ative)?(log)?(likelihood|lik|prob|elbo)|(cross|binarycross)entropy|xent|bce|kld|divergence|deviance"
    r"|r?msl?e|n?rmse|rmsd|mae|medae|mase|[sw]?mape|wape|crps|brier|[wce]er|ece|fpr|fnr|perplexity|ppl|bp[bcd]"
    r"|bitsper\w+|fid|kid|fvd|lpips|hausdorff|hd95|chamfer|wasserstein|mpjpe|absrel|daviesbouldin|regret|latency"
)
# These words have other meanings too, so they count only in a name with none of the above: top5_error, depth_map_mse.
_PERHAPS_HIGHER = re.compile(r"scores?|(log)?likelihood|loglik|logprob|elbo|m?ap\d*|top\d+")
_PERHAPS_LOWER = re.compile(r"\w+loss|dist(ance)?|cost|ce|kl|l[12]|huber|hinge|hamming|[af]de|epe|emd|mmd|mad|[mr]ss")
# With one of these before or after it, a word no longer says the name's direction: neg_mse, accuracy_drop.
_TURNS_NEXT = re.compile(r"neg(ative|ated)?|minus|inv(erse)?|delta")
_TURNS_PREVIOUS = re.compile(r"drop|gap|diff(erence)?|delta|change|gain|reduction|decrease|improvement|std|var(iance)?")


def mode_by_name(name: str) -> Mode | None:
    """`min` or `max`, or None for a name that says neither direction, or both."""
    words = list(_words(name))

    def places(pattern: re.Pattern[str]) -> list[int]:
        return [place for place, word in words if pattern.fullmatch(word)]

    losses = places(_LOSS)
    higher, lower = places(_HIGHER), losses + places(_LOWER)
    if not (higher or lower):
        if name.startswith(("time/", "memory/")):
            return "min"
        higher, lower = places(_PERHAPS_HIGHER), places(_PERHAPS_LOWER)
    if not (found := higher + lower):
        return None
    is_negated = any(place < max(found) and place not in lower for place in places(_TURNS_NEXT))
    if is_negated or any(place > max(found) for place in places(_TURNS_PREVIOUS)):
        return None
    if max(found) in losses and all(word != "at" for _, word in words):  # A dice_loss is a loss.
        return "min"
    return None if higher and lower else "max" if higher else "min"


def _words(name: str) -> Iterator[tuple[int, str]]:
    """Every short run of pieces, with the place of its first: a word may span several (mIoU, exact_match)."""
    pieces = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|/", name.replace("@", "_at_"))
    for start in range(len(pieces)):
        for end in range(start, min(start + 4, len(pieces))):
            yield start, "".join(pieces[start : end + 1]).lower()
