"""All that touches TensorFlow Datasets.

`prepared` writes and reads the built-in sets, and `stock` reads what stock TFDS prepares.
"""
