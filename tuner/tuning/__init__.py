"""Runs a plan on a farm: baselines, trials and finals, or a benchmark."""
