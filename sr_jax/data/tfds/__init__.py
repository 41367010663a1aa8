"""TensorFlow Datasets.

`cache` prepares and reads the built-in sets, and `stock` reads what stock TFDS prepares.
"""
