"""DICOM parsing, header extraction and the display pipeline."""
