"""The AdURA-Net architecture and its pruning."""
