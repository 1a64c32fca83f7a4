"""What ``iter(loader)`` runs: epochs, the passes that they are made of, and the choice of feed."""
