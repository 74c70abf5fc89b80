"""`demur predict --out`: any number of files to one CSV file, written as it goes, and resumed after a kill."""
