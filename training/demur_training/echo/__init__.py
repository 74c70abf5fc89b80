"""Echo training: label tables, calibration, reports, Pseudo-D and the simulator."""
