"""Works out which rules and experiments `trace verify` applies."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ranktrace._analyzer.check.config import CheckConfig
from ranktrace._analyzer.check.experiments import DeclaredExperiment, all_experiments
from ranktrace._analyzer.check.finding import Category
from ranktrace._analyzer.rules import all_rules
from ranktrace._tracer.format.errors import TraceError


class VerifySelection(NamedTuple):
    """The settings for the rules, and the experiments to run."""

    config: CheckConfig
    experiments: list[DeclaredExperiment]


def select_checks(config: CheckConfig, only: Sequence[str]) -> VerifySelection:
    """Apply `--only`, which replaces the settings' `select`. Each text may list several names."""
    if only:
        names = _expand_groups(_parse_names(only, config))
        own_rules = [rule for rule in config.own_rules if {rule.name, rule.category} & set(names)]
        config = replace(config, select=names, own_rules=own_rules)
    experiments = [each for each in all_experiments() if config.is_selected(each.rule)]
    return VerifySelection(config, experiments)


def _expand_groups(names: list[str]) -> list[str]:
    """Replace each group with its experiments. So `update` is the group, and not the category."""
    expanded = []
    for name in names:
        members = [each.name for each in all_experiments() if each.group == name]
        expanded += members or [name]
    return expanded


def _parse_names(texts: Sequence[str], config: CheckConfig) -> list[str]:
    valid = [rule.name for rule in (*all_rules(), *config.own_rules)] + [*map(str, Category)]
    for experiment in all_experiments():
        valid += [experiment.name, experiment.group]
    by_spelling = {_spelling(name): name for name in valid}

    names = []
    for word in ",".join(texts).split(","):
        spelling = _spelling(word)
        if not spelling:
            continue
        if spelling not in by_spelling:
            (nearest,) = difflib.get_close_matches(spelling, by_spelling, n=1, cutoff=0)
            raise TraceError(
                f"there is no experiment or rule '{word.strip()}'; "
                f"did you mean '{by_spelling[nearest]}'?"
            )
        names.append(by_spelling[spelling])
    if not names:
        raise TraceError("--only names nothing; `trace rules` lists the experiments and rules")
    return names


def _spelling(name: str) -> str:
    """Let `Round trip` and `round_trip` stand for `round-trip`."""
    return re.sub(r"[\s_]+", "-", name.strip().lower())
