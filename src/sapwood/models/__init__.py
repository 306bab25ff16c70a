"""Loads and saves stock transformers models."""
