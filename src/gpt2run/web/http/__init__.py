"""What every request goes through: access, its body, errors and the request log."""
