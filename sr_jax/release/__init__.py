"""Checkpoints of the authors' PyTorch code (coder3000/SR-CapsNet), called "the release" here."""
