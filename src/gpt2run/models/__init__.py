"""Where weights come from, the formats that they come in, and the bundle that they become."""
