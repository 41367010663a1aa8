"""Evaluations under attack: the paper's, and the audit."""
