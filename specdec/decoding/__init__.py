"""The one loop, with sampling, verifiers, stopping and statistics. It knows no architecture."""
