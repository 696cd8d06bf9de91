"""The papers' prior: a diagonal Gaussian (eq. 4)."""

from storyvae.nn.gaussian import GaussianHead

Prior = GaussianHead
