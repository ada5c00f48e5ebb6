"""From a state-space model and its globals to a Gaussian: linearisation, quadrature, Newton's method, Laplace."""
