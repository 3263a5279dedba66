"""Test metrics, baselines, verdicts, the report and the papers' studies."""
