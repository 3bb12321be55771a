"""Everything beyond the default experiment. Importing this plugs each module into the script."""

from self_consistency import ADDONS, FROM_REPLIES, Batch
from self_consistency_addons import (
    agreement,
    asking,
    comparison,
    early_stopping,
    latex,
    letters,
    plots,
    pools,
    problems,
    server,
    showing,
    stopping_report,
    untyped,
    weighting,
    words,
)


def wave_batch() -> type[Batch]:
    from self_consistency_addons.waves import WaveBatch  # which imports MLX

    return WaveBatch


ADDONS.fast_batch = wave_batch
ADDONS.answer_types |= {
    "choice": letters.CHOICE,
    "yesno": words.YES_OR_NO,
    "text": words.TEXT,
    "math": latex.MATH,
    "phrase": untyped.PHRASE,
    FROM_REPLIES: untyped.UNTYPED,
}
ADDONS.load_problems = problems.load_any_problems
ADDONS.load_pool = pools.load_pool
ADDONS.server = server.ServedModel
ADDONS.early_stopping = early_stopping.StoppingQuota
ADDONS.figures += [
    server.add_figures,
    latex.add_figures,
    weighting.add_figures,
    stopping_report.add_figures,
    agreement.add_figures,
]
ADDONS.headlines += [stopping_report.stopped_section, untyped.winners_section]
ADDONS.sections += [
    weighting.weighting_section,
    stopping_report.stopping_section,
    agreement.agreement_section,
]
ADDONS.commands += [showing.COMMAND, comparison.COMMAND, asking.COMMAND]
ADDONS.exports += [plots.EXPORT]
ADDONS.names |= {
    "ask": asking.ask,
    "inspect": showing.inspect,
    "compare": comparison.compare,
    "Comparison": comparison.Comparison,
    "plot": plots.plot,
}
