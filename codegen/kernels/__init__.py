"""What the algorithms share between targets."""
