"""How much a conditional VAE uses its latent.

The posterior's mean moves with the context even when z is dead. So each posterior comes here in
the units of its own prior, which makes every prior the standard normal.
"""

import numpy as np
from jaxtyping import Float
from scipy.special import logsumexp

_ACTIVE_VARIANCE = 0.01
MIXED_SENTENCES = 5000  # The mutual information is at most the log of this.


def active_units(means: Float[np.ndarray, "N Z"]) -> int:
    """The dimensions whose mean varies from sentence to sentence (Burda et al. 2016)."""
    return int((means.var(0) >= _ACTIVE_VARIANCE).sum())


def mutual_information(means: Float[np.ndarray, "N Z"], stds: Float[np.ndarray, "N Z"]) -> float:
    """Nats that z holds about which sentence it came from: E[log q(z|x) - log q(z)].

    q(z) is the mixture of all the posteriors, and each gives one z.
    """
    means, stds = (np.asarray(x[:MIXED_SENTENCES], np.float64) for x in (means, stds))
    z, precisions = means + stds * np.random.RandomState(0).normal(size=means.shape), stds**-2
    offsets = (means**2 * precisions / 2 + np.log(stds)).sum(1)
    log_q = z @ (means * precisions).T - z**2 @ precisions.T / 2 - offsets
    return float(np.mean(log_q.diagonal() - logsumexp(log_q, 1)) + np.log(len(z)))
