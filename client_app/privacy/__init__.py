"""A site's side of privacy: its policy, its part in a masked sum, its noise and its ledgers."""
