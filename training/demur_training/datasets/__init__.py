"""Label tables, PACS exports and records as labelled data sets, and their splits."""
