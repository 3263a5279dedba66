"""The first stage: candidate generators, exact and IVF search, and eligibility filters."""
