"""Input files: listing, unpacking, study identity and the policy on unread files."""
