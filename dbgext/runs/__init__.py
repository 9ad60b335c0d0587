"""Runs: ordered folders of tensors."""
