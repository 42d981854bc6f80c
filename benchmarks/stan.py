"""Six of the applied models in Stan, non-centred where that suits them, run by stanli."""

_GROUPED = "int N; int G; array[N] int group;"

PROGRAMS = {
    "binomial_groups": f"""
        data {{ {_GROUPED} matrix[N, 4] x; array[N] int n; array[N] int y; }}
        parameters {{ vector[4] beta; real<lower=0> tau; vector[G] z; }}
        transformed parameters {{ vector[G] u = tau * z; }}
        model {{
          beta ~ normal(0, 2.5); tau ~ std_normal(); z ~ std_normal();
          y ~ binomial_logit(n, x * beta + u[group]);
        }}""",
    "overdispersed_counts": f"""
        data {{ {_GROUPED} matrix[N, 6] x; array[N] int y; }}
        parameters {{
          vector[6] beta; real<lower=0> tau_group; real<lower=0> tau_row; vector[G] z; vector[N] w;
        }}
        transformed parameters {{ vector[G] u = tau_group * z; vector[N] e = tau_row * w; }}
        model {{
          beta ~ normal(0, 5); tau_group ~ exponential(1); tau_row ~ exponential(1);
          z ~ std_normal(); w ~ std_normal();
          y ~ poisson_log(x * beta + u[group] + e);
        }}""",
    "correlated_slopes": f"""
        data {{ {_GROUPED} vector[N] day; vector[N] y; }}
        parameters {{
          vector[2] beta; vector<lower=0>[2] tau; cholesky_factor_corr[2] C; matrix[2, G] z;
          real<lower=0> sigma;
        }}
        transformed parameters {{
          matrix[G, 2] b = (rep_matrix(beta, G) + diag_pre_multiply(tau, C) * z)';
        }}
        model {{
          beta ~ normal([250, 0], [100, 30]); tau ~ normal(0, 30); C ~ lkj_corr_cholesky(2);
          to_vector(z) ~ std_normal(); sigma ~ normal(0, 50);
          y ~ normal(b[group, 1] + b[group, 2] .* day, sigma);
        }}""",
    "zero_inflated_counts": f"""
        data {{ {_GROUPED} matrix[N, 8] x; array[N] int y; }}
        parameters {{
          vector[8] beta; vector[2] gamma; real<lower=0> tau; real<lower=0> alpha; vector[G] z;
        }}
        transformed parameters {{ vector[G] u = tau * z; }}
        model {{
          vector[N] eta = x * beta + u[group];
          vector[N] present = x[:, 1:2] * gamma;
          beta ~ normal(0, 2); gamma ~ normal(0, 1.5); tau ~ std_normal(); alpha ~ gamma(2, 1);
          z ~ std_normal();
          for (i in 1:N) {{
            real count = log_inv_logit(present[i]) + neg_binomial_2_log_lpmf(y[i] | eta[i], alpha);
            target += y[i] == 0 ? log_sum_exp(log1m_inv_logit(present[i]), count) : count;
          }}
        }}""",
    "local_level": """
        data { int N; vector[N] y; }
        parameters { real<lower=0> tau; real<lower=0> sigma; vector[N] z; }
        transformed parameters {
          vector[N] level = 1100 + cumulative_sum(append_row(300 * z[1], tau * z[2:N]));
        }
        model {
          tau ~ normal(0, 100); sigma ~ normal(0, 200); z ~ std_normal(); y ~ normal(level, sigma);
        }""",
    "censored_survival": f"""
        data {{ {_GROUPED} array[N] int treated; array[N] int censored; vector[N] y; }}
        parameters {{ vector[2] beta; real<lower=0> tau; real<lower=0> shape; vector[G] z; }}
        transformed parameters {{ vector[G] u = tau * z; }}
        model {{
          beta ~ normal([2, 0], 2); tau ~ normal(0, 0.5); shape ~ gamma(4, 3); z ~ std_normal();
          for (i in 1:N) {{
            real scale = exp(beta[1] + beta[2] * treated[i] + u[group[i]]);
            if (censored[i]) target += weibull_lccdf(y[i] | shape, scale);
            else target += weibull_lpdf(y[i] | shape, scale);
          }}
        }}""",
}


def sample(name, data, wanted):
    """At stanli's defaults, the draws of those of `wanted` that it has, chain by chain."""
    import stanli

    data = data | {"N": len(data["y"])}
    if "group" in data:
        data |= {"group": data["group"] + 1, "G": int(data["group"].max()) + 1}
    fit = stanli.Model(stan_code=PROGRAMS[name], data=data).sample(seed=1, refresh=0)
    return {name: fit.draws(name) for name in wanted if name in fit}
