"""The chest task in training: its tables, calibration and report, and AdURA-Net."""
