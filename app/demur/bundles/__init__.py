"""Loading of model bundles, and migration of older card formats."""
