"""The decisions in a node's new spec, for the log. Reservations show in their pods' Events."""

from collections.abc import Iterator, Mapping

from reslice.model.annotations import Spec, encode_layout


def spec_changes(before: Spec, after: Spec) -> Iterator[tuple[Mapping[str, object], str]]:
    """The fields and the words of one line for each."""
    for gpu, layout in after.layouts.items():
        if layout != before.layouts.get(gpu):
            yield {"gpu": gpu, "reason": "Planned"}, f"GPU {gpu}: [{encode_layout(layout)}]"
    for gpu in sorted({*before.drains, *after.drains}):
        old, new = (encode_layout(spec.drains.get(gpu, ())) for spec in (before, after))
        if new != old:
            yield {"gpu": gpu, "reason": "Draining"}, f"GPU {gpu}: draining [{new}]"
    if after.sharing != before.sharing:
        rules = [f"{rule.policy} on GPUs {list(rule.gpus)}" for rule in after.sharing]
        yield {"reason": "Sharing"}, f"shares: {', '.join(rules) or 'none'}"
