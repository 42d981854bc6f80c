"""Binary data in small clusters, with their posterior by quadrature."""

import numpy as np
import pymc as pm
from scipy import special, stats


def clusters(hits, centred, trials=3):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu"), pm.HalfNormal("tau", 1.5)
        if centred:
            u = pm.Normal("u", mu, tau, shape=len(hits))
        else:
            u = pm.Deterministic("u", mu + tau * pm.Normal("z", shape=len(hits)))
        pm.Binomial("y", trials, logit_p=u, observed=hits)
    return model


def by_quadrature(hits, trials=3):
    """Gauss-Hermite for each cluster, on a grid of the mean and the scale; and the evidence."""
    mu, tau = (x.ravel() for x in np.meshgrid(np.linspace(-3, 3, 90), np.arange(0.025, 7, 0.05)))
    z, weights = np.polynomial.hermite_e.hermegauss(80)
    u = mu[:, None] + tau[:, None] * z
    joint = (
        stats.binom.pmf(np.arange(trials + 1)[:, None, None], trials, special.expit(u)) * weights
    )
    each = joint.sum(axis=2)
    log_joint = np.log(each / weights.sum())[hits].sum(axis=0)
    log_joint += stats.norm.logpdf(mu) + stats.halfnorm.logpdf(tau, scale=1.5)
    w, log_evidence = special.softmax(log_joint), special.logsumexp(log_joint, b=0.05 * 6 / 89)
    first, second = (((joint * u**k).sum(axis=2) / each @ w)[hits] for k in (1, 2))
    scales = {
        n: (w @ x, np.sqrt(w @ x**2 - (w @ x) ** 2)) for n, x in {"mu": mu, "tau": tau}.items()
    }
    return scales | {"u": (first, np.sqrt(second - first**2))}, log_evidence
