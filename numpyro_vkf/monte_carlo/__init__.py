"""What the diagnostics compute from draws: weights, Markov chains, predictions, and rival modes."""
