"""What is added to the magnet's signal. Each kind is one file."""
