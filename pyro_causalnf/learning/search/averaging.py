"""The last search for a location that holds ramps. Averaging them over subsamples is dear, so it is done only once."""

from pyro_causalnf.learning.search.candidate import Candidate, MechanismT
from pyro_causalnf.mechanisms.scalar.ramps import Ramps

__all__ = ["with_averaged_ramps"]


def with_averaged_ramps(candidate: Candidate[MechanismT], known_variance: bool = True) -> Candidate[MechanismT]:
    """Search for the location again, under the noise that was chosen, with an average of ramps in place of one fit."""
    if not any(isinstance(term, Ramps) for term in candidate.mechanism.location.terms):
        return candidate
    candidate.search.smooth.averages_ramps = True
    return candidate.with_new_location(known_variance)
