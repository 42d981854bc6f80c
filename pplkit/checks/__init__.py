"""Evidence for a verdict: importance weights, other modes, tails and MCMC diagnostics."""
