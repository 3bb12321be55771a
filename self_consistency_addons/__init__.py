"""Everything beyond the default experiment. Importing this plugs each module into the script."""

from self_consistency import ADDONS, FROM_REPLIES
from self_consistency_addons import asking, comparison, latex, plots, pools, problems, showing, untyped, words

ADDONS.answer_types |= {
    "choice": words.CHOICE,
    "yesno": words.YES_OR_NO,
    "text": words.TEXT,
    "math": latex.MATH,
    FROM_REPLIES: untyped.UNTYPED,
}
ADDONS.load_problems = problems.load_any_problems
ADDONS.load_pool = pools.load_pool
ADDONS.sections += [untyped.winners_section]
ADDONS.commands += [showing.COMMAND, comparison.COMMAND, asking.COMMAND]
ADDONS.exports += [plots.EXPORT]
ADDONS.names |= {
    "ask": asking.ask,
    "inspect": showing.inspect,
    "compare": comparison.compare,
    "Comparison": comparison.Comparison,
    "plot": plots.plot,
}
