"""What to rent and what it costs: arithmetic over dated prices, with no TensorFlow or network."""
