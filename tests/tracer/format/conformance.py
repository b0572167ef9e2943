"""Checks the events of a trace against the types and roles that each kind declares."""

import typing

import msgspec

from ranktrace._tracer.format.vocabulary import KIND_SPECS, Phase


def violations(file):
    """Return a sentence for each way in which a `TraceFile` departs from the declarations."""
    found = set()
    kinds = {}
    checked = set()
    for row in file.records():
        kinds[row.seq] = row.kind
        is_end = row.phase == Phase.END
        if (row.kind, is_end, id(row.details)) in checked:  # equal details are one object
            continue
        checked.add((row.kind, is_end, id(row.details)))
        if row.kind not in KIND_SPECS:
            found.add(f"there is no kind '{row.kind}'")
            continue
        spec = KIND_SPECS[row.kind]
        declared = spec.outcome if is_end else spec.details
        try:
            converted = msgspec.convert(row.details, declared)
        except msgspec.ValidationError as error:
            found.add(f"{row.kind}: {error}")
            continue
        if typing.is_typeddict(declared):
            found.update(
                f"{row.kind}: undeclared key {key}" for key in _lost(row.details, converted)
            )
    for reading in file.readings():
        kind = kinds.get(reading.event)
        if kind in KIND_SPECS and reading.role not in KIND_SPECS[kind].roles:
            found.add(f"{kind}: undeclared role {reading.role}")
    return sorted(found)


def _lost(stored, converted):
    """Yield the keys, at any depth, that msgspec has left out because no type declares them."""
    if isinstance(stored, dict):
        for key, value in stored.items():
            if key in converted:
                yield from _lost(value, converted[key])
            else:
                yield key
    elif isinstance(stored, list):
        for item, converted_item in zip(stored, converted, strict=True):
            yield from _lost(item, converted_item)
