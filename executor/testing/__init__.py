"""These tools compare one back end with another."""
