"""Reference labels: their spreadsheets, their vocabulary, and their matching to studies."""
