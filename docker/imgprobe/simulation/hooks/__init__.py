"""What runs in each simulated Python process. It is loaded by path, so it imports nothing else of imgprobe."""
