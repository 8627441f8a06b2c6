"""One layout for segments that were built on different nights: the one that building them together would give."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.config import Config
from pipeline.data.actions import action_names
from pipeline.data.arrays import TOO_MANY_FIELDS
from pipeline.data.fields import commonest, declared_type, in_order, mostly_numbers
from pipeline.data.items import Items, with_items
from pipeline.data.limits import MAX_FIELDS
from pipeline.data.tally import Tally, group_of
from pipeline.data.writer import Segment
from pipeline.errors import require
from pipeline.schema import Field, Layout
from pipeline.serving.values import fold


def merged_layout(segments: Sequence[Segment], tally: Tally, config: Config, items: Items | None) -> Layout:
    """It has the fields, levels and actions that some accepted row has. `tally` is the segments' total."""
    layouts = [segment.layout for segment in segments if segment.parts]
    layout = replace(
        layouts[-1],
        state=_merged(segments, tally, "state", config.logs.state),
        allowed_path=max(layout.allowed_path for layout in layouts),
    )
    require(bool(layout.state or layout.pictures), "logs.state: these columns hold no values.")
    if layout.kind == "parametric":
        fields = _merged(segments, tally, "candidates", ["action"])
        return replace(layout, action_fields=fields, choices=int(tally.ranges["choices"][1]))
    if layout.kind == "continuous":
        return layout
    names = action_names(config.logs, {*tally["actions"], *tally["offered"]})
    return with_items(replace(layout, actions=names, choices=len(names)), config.logs, items)


def _used(segment: Segment, column: str) -> list[Field]:
    fields = segment.layout.state if column == "state" else segment.layout.action_fields
    return [field for field in fields if group_of(column, field) in segment.tally.counts]


def _merged(segments: Sequence[Segment], tally: Tally, column: str, names: Sequence[str]) -> tuple[Field, ...]:
    fields = {field.path: field for segment in segments for field in _used(segment, column)}
    require(len(fields) <= MAX_FIELDS, TOO_MANY_FIELDS)
    return tuple(
        field
        if field.levels is None
        else replace(field, levels=tuple(sorted(commonest(tally[group_of(column, field)]))))
        for field in map(fields.__getitem__, in_order(fields, names))
    )


def agree(segments: Sequence[Segment], config: Config, items: Items | None) -> bool:
    """Whether they took each column for the same thing, as they would have if built together."""
    if not (segments := [segment for segment in segments if segment.parts]):
        return True
    if len(set(map(_outline, segments))) > 1:
        return False
    tally = Tally.total(segment.tally for segment in segments)
    for column in ("state", "candidates"):
        alike: dict[tuple[object, ...], list[Field]] = {}
        for field in (field for segment in segments for field in _used(segment, column)):
            alike.setdefault((fold(str(field.path[0])), *field.path[1:]), []).append(field)
        for field, *others in alike.values():
            if len({(f.path, f.levels is None, f.dates, f.decimal) for f in (field, *others)}) > 1:
                return False
            # A few numbers may be codes, and yet too many over all the days.
            guessed = field.levels is not None and not declared_type(field, config.features.types)
            judged = (mostly_numbers(f.levels or ()) for f in (field, *others))
            if guessed and mostly_numbers(tally[group_of(column, field)]) and not any(judged):
                return False
    # A list of probabilities is in the order of the actions' names.
    actions = merged_layout(segments, tally, config, items).actions if config.policy_columns else None
    return all(actions in (None, segment.layout.actions) for segment in segments)


def _outline(segment: Segment) -> tuple[object, ...]:
    layout = segment.layout
    dimensions = layout.action_fields if layout.kind == "continuous" else ()
    return layout.kind, layout.pictures, layout.action_is_text, layout.action_is_index, dimensions, segment.timed
