"""Devices, model locations, content-keyed caches and atomic writes."""
