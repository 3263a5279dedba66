"""All that the commands do, as Python functions. Data may be given as paths or as data frames."""

from tfreq.utils.public_api import wrap_api_function
from tfreq.utils.runtime import import_tensorflow_quietly

import_tensorflow_quietly()

from tfreq.workflows.analyse import analyse  # noqa: E402
from tfreq.workflows.compare import compare  # noqa: E402
from tfreq.workflows.fit import fit  # noqa: E402
from tfreq.workflows.funnel import Funnel  # noqa: E402
from tfreq.workflows.model import Model, load  # noqa: E402
from tfreq.workflows.prepare import prepare  # noqa: E402
from tfreq.workflows.tune import tune  # noqa: E402

analyse = wrap_api_function(analyse)
compare = wrap_api_function(compare)
fit = wrap_api_function(fit)
prepare = wrap_api_function(prepare)
tune = wrap_api_function(tune)

__all__ = ["Funnel", "Model", "analyse", "compare", "fit", "load", "prepare", "tune"]
