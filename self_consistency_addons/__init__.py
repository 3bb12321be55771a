"""Everything beyond the default experiment. Importing this plugs each module into the script."""

from self_consistency import ADDONS
from self_consistency_addons import asking, comparison, plots, showing

ADDONS.commands += [showing.COMMAND, comparison.COMMAND, asking.COMMAND]
ADDONS.exports += [plots.EXPORT]
ADDONS.names |= {
    "ask": asking.ask,
    "inspect": showing.inspect,
    "compare": comparison.compare,
    "Comparison": comparison.Comparison,
    "plot": plots.plot,
}
