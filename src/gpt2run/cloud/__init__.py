"""What to rent, what it costs, and how to deploy on it. No TensorFlow."""
