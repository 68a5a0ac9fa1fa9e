"""One model each, with its fetching and converting."""
