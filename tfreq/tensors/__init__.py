"""TensorFlow helpers that know nothing about recommendation."""
