"""The chest task: radiographs to a verdict for each finding, flags and triage."""
