"""These tools compare one back end with another, or with transformers."""
