"""kvpress's cache inside a transformers model."""
