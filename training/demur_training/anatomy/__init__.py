"""Training of the network that segments the lungs and the heart."""
