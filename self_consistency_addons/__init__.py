"""Everything beyond the default experiment. Importing this plugs each module into the script.

Most modules are named inside a lambda, as in `addons.pools`, so that a command loads only those that it uses.
"""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING

import self_consistency_addons as addons
from self_consistency import ADDONS, FROM_REPLIES, Analysis, Command, Export, Pools, Result
from self_consistency_addons import agreement, stopping_report, weighting

if TYPE_CHECKING:  # so that mypy checks every lambda
    from self_consistency_addons import (  # noqa: F401
        asking,
        comparison,
        comparison_report,
        early_stopping,
        export,
        fast_batch,
        latex,
        letters,
        plots,
        pools,
        problems,
        server,
        showing,
        untyped,
        words,
    )
else:

    def __getattr__(name: str) -> ModuleType:
        if not find_spec(f"{__name__}.{name}"):
            raise AttributeError(name)
        return import_module(f"{__name__}.{name}")


def add_caveats(result: Result, pools: Pools, analysis: Analysis) -> None:
    if pools.run.settings and pools.run.settings.base_url:
        addons.server.add_figures(result, pools, analysis)
    if result["answer_type"] == "math":
        addons.latex.add_figures(result, pools, analysis)


def winners_section(result: Result) -> Iterator[str]:
    if result["per_problem"][0]["gold"] is None:
        yield from addons.untyped.winners_section(result)


ADDONS.answer_types |= {
    "choice": lambda: addons.letters.CHOICE,
    "yesno": lambda: addons.words.YES_OR_NO,
    "text": lambda: addons.words.TEXT,
    "math": lambda: addons.latex.MATH,
    "phrase": lambda: addons.untyped.PHRASE,
    FROM_REPLIES: lambda: addons.untyped.UNTYPED,
}
ADDONS.load_problems = lambda path, layout: addons.problems.load_any_problems(path, layout)
ADDONS.load_pool = lambda path, layout: addons.pools.load_pool(path, layout)
ADDONS.fast_batch = lambda model: addons.fast_batch.prepare(model)
ADDONS.server = lambda settings, runtime: addons.server.ServedModel(settings, runtime)
ADDONS.early_stopping = lambda run, plan: addons.early_stopping.StoppingQuota(run, plan)
ADDONS.figures += [add_caveats, weighting.add_figures, stopping_report.add_figures, agreement.add_figures]
ADDONS.headlines += [stopping_report.stopped_section, winners_section]
ADDONS.sections += [
    weighting.weighting_section,
    stopping_report.stopping_section,
    agreement.agreement_section,
]
ADDONS.format_comparison = lambda result: addons.comparison_report.format_comparison(result)
ADDONS.commands += [
    Command(
        "show",
        "one problem's votes and completions",
        "show 3",
        lambda parser: addons.showing.add_flags(parser),
        lambda args: addons.showing.execute(args),
    ),
    Command(
        "compare",
        "one row for each run, and paired differences where they share questions",
        "compare results/*.jsonl --plot sweep.pdf",
        lambda parser: addons.comparison_report.add_flags(parser),
        lambda args: addons.comparison_report.execute(args),
    ),
    Command(
        "ask",
        "vote on one new question",
        'ask "What is 17%% of 300?"',
        lambda parser: addons.asking.add_flags(parser),
        lambda args: addons.asking.execute(args),
    ),
]
ADDONS.exports += [
    Export(
        "plot",
        "also draw a .png, .svg or .pdf",
        lambda path, plan: addons.plots.check_export(path, plan),
        lambda path, _, result: addons.plots.plot(result, path),
    ),
    Export(
        "csv",
        "also write a row for each completion",
        lambda path, _: addons.export.check_csv(path),
        lambda path, run, result: addons.export.write_csv(path, run, result),
    ),
]
ADDONS.names |= {
    "ask": lambda: addons.asking.ask,
    "inspect": lambda: addons.showing.inspect,
    "compare": lambda: addons.comparison.compare,
    "Comparison": lambda: addons.comparison.Comparison,
    "plot": lambda: addons.plots.plot,
}
