"""The last search for a location. Averaging ramps over subsamples is dear, so it is done only once."""

from dataclasses import replace

from pyro_causalnf.learning.search.candidate import Candidate, MechanismT
from pyro_causalnf.learning.search.regression.search import MANY_INPUTS
from pyro_causalnf.mechanisms.scalar.ramps import Ramps

__all__ = ["with_averaged_ramps"]


def with_averaged_ramps(candidate: Candidate[MechanismT], known_variance: bool = True) -> Candidate[MechanismT]:
    """Search for the location again, under the noise that was chosen, with an average of ramps in place of one fit."""
    terms = candidate.mechanism.location.terms
    is_wide = len(terms) > 1 and len(candidate.inputs) >= MANY_INPUTS
    if not is_wide and not any(isinstance(term, Ramps) for term in terms):
        return candidate
    candidate.search.smooth.averages_ramps = True
    if not is_wide:
        return candidate.with_new_location(known_variance)
    # Fitting the weights of all the averaged forms together would undo the averaging.
    fit = candidate.search.fit(candidate.location_problem(known_variance))
    return replace(candidate.with_location(fit, max_steps=0), keeps_average=True)
