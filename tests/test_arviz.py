"""ArviZ reads a posterior whose likelihood is a TreeFlow distribution."""

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from problems import quick, sloped
from pyro.infer import MCMC, NUTS, Predictive

X, Y, _ = sloped(60, seed=3)
GROUP = torch.arange(60) % 2
SHIFTED = torch.tensor(Y) + torch.tensor([0.8, -0.5])[GROUP]


def converted(mcmc, program):
    if hasattr(arviz, "from_pyro"):  # before ArviZ 1.0, which needs Python 3.12
        return arviz.from_pyro(mcmc)
    site = Predictive(program, mcmc.get_samples()).get_vectorized_trace().nodes["y"]
    log_likelihood = site["fn"].log_prob(site["value"]).reshape(mcmc.num_chains, -1, len(Y))
    posterior = mcmc.get_samples(group_by_chain=True)
    return arviz.from_dict(
        {
            "posterior": {name: draws.numpy() for name, draws in posterior.items()},
            "log_likelihood": {"y": log_likelihood.numpy()},
        }
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_arviz_reads_the_log_likelihood():
    d = quick().fit(*sloped(500)[:2])(X)

    def program():
        with pyro.plate("groups", 2):
            shift = pyro.sample("shift", dist.Normal(torch.zeros(()).double(), 1))
        with pyro.plate("rows", 60):
            pyro.sample("y", d.affine(shift[..., GROUP]), obs=SHIFTED)

    pyro.set_rng_seed(0)
    mcmc = MCMC(NUTS(program, max_tree_depth=4), 100, warmup_steps=40, disable_progbar=True)
    mcmc.run()
    data = converted(mcmc, program)
    expected = d.log_prob(SHIFTED - mcmc.get_samples()["shift"][:, GROUP])
    np.testing.assert_allclose(data.log_likelihood["y"][0], expected, atol=1e-4)
    loo = arviz.loo(data)
    assert 0.8 < (loo.p_loo if hasattr(arviz, "from_pyro") else loo.p) < 4  # two parameters
