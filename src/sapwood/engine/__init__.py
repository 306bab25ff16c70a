"""Runs stock models over packs: attention, the chunked head, scoring, sampling and the self-check."""
