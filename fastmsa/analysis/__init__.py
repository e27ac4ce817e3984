"""Ablations, figures and the report."""
