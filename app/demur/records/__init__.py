"""The optional store of results and outcomes. Its modules are imported only on demand: SQLAlchemy loads slowly."""

DEFAULT_SAMPLE_FRACTION = 0.1  # of the negative studies, which the worklist mixes into its first tier
