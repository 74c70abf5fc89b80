"""Importers that convert externally trained networks to bundles, one module per source."""
